"""Python runs this first in every process under `forked_up_workers`. See tests/support/up_workers.py."""

import json
import os
import signal
import socket
import sys


def be_handle_of_forked_worker(arguments):
    connection = socket.create_connection(("127.0.0.1", int(os.environ["TEST_RELAY_PORT"])))
    request = [arguments, os.environ | {"TEST_HANDLE_PID": str(os.getpid())}]
    connection.sendall(json.dumps(request).encode() + b"\n")
    signal.signal(signal.SIGTERM, lambda *_: connection.sendall(b"T"))
    while output := connection.recv(1 << 16):
        sys.stderr.buffer.write(output)
        sys.stderr.buffer.flush()
    os._exit(0)


match sys.orig_argv[1:]:
    case ["-P", "-m", "baton", "prefill" | "decode" | "unified" as role, *flags]:
        be_handle_of_forked_worker([role, *flags])
