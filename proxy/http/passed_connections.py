"""Passes accepted connections from the process that listens to one that serves, over a Unix socket."""

import errno
import os
import socket


def pass_connection(client: socket.socket, channel: socket.socket) -> bool:
    """Returns False if the other end has gone, or has too many waiting. The caller closes its own copy."""
    try:
        socket.send_fds(channel, [b"c"], [client.fileno()])
    except OSError:
        return False
    return True


class PassedConnections:
    """The receiving end, which a `Listener` uses as it would a listening socket."""

    def __init__(self, channel: socket.socket) -> None:
        channel.setblocking(False)
        self._channel = channel

    def fileno(self) -> int:
        return self._channel.fileno()

    def accept(self) -> tuple[socket.socket, None]:
        mark, descriptors, _, _ = socket.recv_fds(self._channel, 1, 1)
        if not mark:
            raise ConnectionResetError
        if not descriptors:  # the system has closed the connection in its place
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        client = socket.socket(fileno=descriptors[0])
        client.set_inheritable(False)
        return client, None

    def close(self) -> None:
        self._channel.close()
