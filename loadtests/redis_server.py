"""A private Redis on loopback, for tests and benchmarks. It syncs to disk at every write."""

import subprocess
import time
from pathlib import Path
from typing import Any, Self

import redis


class RedisServer:
    def __init__(self, folder: Path, port: int, program: str = "redis-server", *flags: str) -> None:
        folder.mkdir(exist_ok=True)
        self.url = f"redis://127.0.0.1:{port}"
        self.client: Any = redis.Redis.from_url(self.url, protocol=2)
        self._command = [program, "--bind", "127.0.0.1", "--port", str(port), "--dir", str(folder)]
        self._command += ["--save", "", "--appendonly", "yes", "--appendfsync", "always", *flags]

    def start(self) -> None:
        self._process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        while self._process.poll() is None:
            try:
                self.client.ping()
                return
            except redis.ConnectionError:
                time.sleep(0.05)
        raise RuntimeError(f"redis-server exited with {self._process.returncode}")

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def add(self, stream: str, messages: list[dict[str, Any]]) -> None:
        with self.client.pipeline(transaction=False) as commands:
            for message in messages:
                commands.xadd(stream, message)
            commands.execute()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
