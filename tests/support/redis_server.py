import contextlib
import shutil
import subprocess

import redis

from tests.support.waiting import free_port, wait_for


class RedisServer:
    def __init__(self, folder, tls_folder=None, password=None):
        assert shutil.which("redis-server"), "The tests need redis-server on PATH. `make test` installs it."
        self._folder, self._port = folder, free_port()
        self.url = f"redis://127.0.0.1:{self._port}"
        self._options = ["--port", self._port]
        if tls_folder:
            self.url = f"rediss://:{password}@127.0.0.1:{self._port}?ssl_ca_certs={tls_folder / 'ca.pem'}"
            self._options = [
                "--port",
                0,
                "--tls-port",
                self._port,
                "--tls-auth-clients",
                "no",
                "--requirepass",
                password,
            ]
            self._options += ["--tls-cert-file", tls_folder / "cert.pem", "--tls-key-file", tls_folder / "key.pem"]
        self.client = redis.Redis.from_url(self.url)

    def start(self):
        command = ["redis-server", "--bind", "127.0.0.1", *map(str, self._options), "--save", ""]
        self.process = subprocess.Popen(command, cwd=self._folder, stdout=subprocess.DEVNULL)
        wait_for(self._answers)

    def stop(self):
        self.process.kill()
        self.process.wait()

    def _answers(self):
        with contextlib.suppress(redis.ConnectionError):
            return self.client.ping()
