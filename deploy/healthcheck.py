"""`python -IS healthcheck.py PORT` fails unless /health there answers 200.

It runs within a worker's CPU quota, and so takes its time from the streams. Hence a bare socket and no HTTP library.
"""

import os
import socket
import sys

try:
    connection = socket.create_connection(("127.0.0.1", int(sys.argv[1])), timeout=4)
    if os.environ.get("BATON_SSL_CERTFILE"):
        import ssl

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE  # the certificate is for the public name
        connection = context.wrap_socket(connection)
    connection.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n")
    answer = connection.makefile("rb").read().decode(errors="replace")
except OSError as error:
    sys.exit(f"No answer: {error}")
sys.exit(0 if answer.split()[1:2] == ["200"] else f"Not ready: {answer}")
