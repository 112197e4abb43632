"""`python -IS healthcheck.py PORT` fails unless /health there answers 200.

It runs within a worker's CPU quota, and so takes its time from the streams. That is why it uses a bare socket, and
imports no HTTP library.
"""

import os
import socket
import sys


def connect(port: int) -> socket.socket:
    connection = socket.create_connection(("127.0.0.1", port), timeout=4)
    if not os.environ.get("BATON_SSL_CERTFILE"):
        return connection

    import ssl

    # The certificate is for the public name, so it cannot be verified on loopback.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return context.wrap_socket(connection)


def main() -> None:
    try:
        connection = connect(int(sys.argv[1]))
        connection.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n")
        response = connection.makefile("rb").read().decode(errors="replace")
    except OSError as error:
        sys.exit(f"No answer: {error}")
    if not response.startswith(("HTTP/1.1 200", "HTTP/1.0 200")):
        sys.exit(f"Not ready: {response}")


if __name__ == "__main__":
    main()
