"""Stands in for vLLM in the race's tests. It sends two tokens an event, and dies at a request with a penalty.

Its last argument is `--port=N`. With `--stubborn` it ignores SIGTERM, and has a child in a session of its own.
"""

import json
import os
import signal
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'{"version": "0.0.1"}')

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if "repetition_penalty" in body:
            os._exit(1)
        self.send_response(200)
        self.end_headers()
        for left in range(body["max_tokens"], 0, -2):
            choice = {"text": "x", "token_ids": [7] * min(2, left), "finish_reason": "length" if left <= 2 else None}
            self.wfile.write(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())
            time.sleep(0.003)


if __name__ == "__main__":
    if "--stubborn" in sys.argv:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        child = subprocess.Popen(["sleep", "600"], start_new_session=True)
        print(f"pids {os.getpid()} {child.pid}", flush=True)
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[-1].removeprefix("--port="))), Handler).serve_forever()
