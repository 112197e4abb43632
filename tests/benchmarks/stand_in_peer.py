"""Stands in for llama.cpp's server. Its last argument is the port.

It counts a token too few if it was started with the flag that STAND_IN_MISCOUNTS_WITH names.
"""

import json
import os
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MISCOUNTS = os.environ.get("STAND_IN_MISCOUNTS_WITH") in sys.argv


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        tokens = body["max_tokens"]
        self.send_response(200)
        self.end_headers()
        for _ in range(tokens):
            self.send_event({"choices": [{"text": "x"}]})
            time.sleep(0.001)
        usage = {"completion_tokens": tokens - 1 if MISCOUNTS else tokens}
        self.send_event({"choices": [{"text": "", "finish_reason": "length"}], "usage": usage})

    def send_event(self, event):
        self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())


class Server(ThreadingHTTPServer):
    request_queue_size = 64  # a whole batch connects at once


if __name__ == "__main__":
    Server(("127.0.0.1", int(sys.argv[-1])), Handler).serve_forever()
