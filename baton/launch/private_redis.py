"""A Redis that belongs to one `baton up`: on loopback, with a password, and with nothing on disk."""

import secrets
import shutil

from baton.launch.supervisor import Child
from serving_core.rpc.sockets import listen


def find_redis_server() -> str | None:
    return shutil.which("redis-server") or shutil.which("valkey-server")


def private_redis() -> tuple[Child, str] | None:
    """The server, not yet started, and its URL. None if Redis is not installed."""
    program = find_redis_server()
    if program is None:
        return None
    with listen("127.0.0.1", 0) as probe:
        port = probe.getsockname()[1]
    password = secrets.token_hex(16)
    settings = {
        "bind": "127.0.0.1",
        "port": port,
        "requirepass": password,
        "save": '""',
        "dbfilename": f"{secrets.token_hex(8)}.rdb",  # or it would load a dump.rdb that lies in the working folder
    }
    # The config comes on standard input, which keeps the password out of the process list.
    config = "".join(f"{name} {value}\n" for name, value in settings.items())
    server = Child("Redis server", [program, "-"], stdin=config.encode())
    return server, f"redis://:{password}@127.0.0.1:{port}"
