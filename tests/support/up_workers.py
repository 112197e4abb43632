"""Makes any `baton up` that a test starts, however deep in another command, get its workers from the zygote.

That saves each worker five seconds of imports. `up` still starts a child, but it is only a *handle*, which
worker_handle/sitecustomize.py takes over. The worker has the handle's arguments and environment, and reports the
handle's pid as its own. It gets the handle's SIGTERM and prints through it, and either's end is the other's.

So the pid in /cluster has the command line and the environment that `up` gave, but no ports, memory or cores. A test of
how `up` restarts, pins or stops its children should do without this.
"""

import contextlib
import json
import os
import select
import socketserver
import threading
from pathlib import Path
from unittest import mock

_POLL_S = 0.05


class _Relay(socketserver.StreamRequestHandler):
    """Joins one handle to its worker."""

    def handle(self):
        arguments, env = json.loads(self.rfile.readline())
        worker = self.server.zygote.start(*arguments, env=env)
        with worker.log.open("rb") as log, contextlib.suppress(ConnectionError):
            while not worker.gone:
                self.wfile.write(log.read())
                if select.select([self.connection], [], [], _POLL_S)[0]:
                    if not self.connection.recv(1):
                        break
                    worker.terminate()
            self.wfile.write(log.read())
        worker.kill()


@contextlib.contextmanager
def forked_up_workers(zygote):
    paths = [str(Path(__file__).with_name("worker_handle")), *filter(None, [os.environ.get("PYTHONPATH")])]
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Relay) as server, zygote.scope():
        server.zygote = zygote
        threading.Thread(target=server.serve_forever, args=[_POLL_S]).start()
        before = len(zygote.children)
        try:
            with mock.patch.dict(
                os.environ, PYTHONPATH=os.pathsep.join(paths), TEST_RELAY_PORT=str(server.server_address[1])
            ):
                yield
        finally:
            server.shutdown()
        assert len(zygote.children) > before, "no worker was forked: has the command line of a worker changed?"
