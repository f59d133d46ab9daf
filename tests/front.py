"""A scriptable model, and HTTP by hand, for the tests of the front and the fleet."""

import http.client
import socket
from contextlib import contextmanager

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.foreign import foreign

# Replies with its own name and the body, which may also be an order. It notes each body in a file.
PUPPET = """
import os, signal, time
from pathlib import Path

ROOT = Path("FOLDER")
if (ROOT / "NAME.broken").exists():
    raise OSError("the licence server is down")
BALLAST = b"x" * (MIB << 20)

def handle(batch, context):
    bodies = [bytes(each.get("body", b"")).decode(errors="replace") for each in batch or []]
    for body in bodies:
        with open(ROOT / "NAME.seen", "a") as seen:
            print(body[:40].encode(), file=seen)
        if body.startswith("crash"):
            os.kill(os.getpid(), signal.SIGSEGV)
        if body.startswith("["):
            print(body, flush=True)
        if body.startswith("sleep"):
            time.sleep(float(body.split()[1]))
        if body.startswith("/"):
            open(body, "w").close()
            while os.path.exists(body):
                time.sleep(0.02)
    return [f"NAME {body}" for body in bodies]
"""


def puppet(folder, name, mib=0, **settings):
    handler = PUPPET.replace("FOLDER", str(folder.root)).replace("MIB", str(mib))
    return foreign(folder, name, name, f"model_store/{name}.mar", handler, **settings)


class Visitor:
    """A client of one server."""

    def __init__(self, folder):
        self.folder, self.server = folder, folder.server
        self.url = httpx.URL(self.server.state.inference_url)
        limits = httpx.Limits(max_connections=None)
        self.http = httpx.Client(base_url=self.url, trust_env=False, timeout=60, limits=limits)

    def ask(self, model, body="hello", **arguments):
        return self.http.post(f"/predictions/{model}", content=str(body), **arguments)

    def status(self, model):
        return self.server.client.status().defaults[model]

    def pids(self, model):
        return {each.pid for each in self.status(model).workers if each.is_ready}

    def seen(self, model):
        return (self.folder.root / f"{model}.seen").read_text()

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.server.client.metrics())
        samples = (sample for family in families for sample in family.samples)
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    @contextmanager
    def connection(self):
        with socket.create_connection((self.url.host, self.url.port), timeout=60) as connection:
            yield Connection(connection)


class Connection:
    def __init__(self, connection):
        self.socket, self._file = connection, connection.makefile("rb")

    def post(self, model, body, *headers, version="1.1"):
        lines = [f"POST /predictions/{model} HTTP/{version}", f"Content-Length: {len(body)}"]
        self.socket.sendall("\r\n".join([*lines, *headers, "", body]).encode())

    def reply(self):
        status = int(self._file.readline().split()[1])
        length = int(http.client.parse_headers(self._file)["Content-Length"])
        return status, self._file.read(length).decode()

    def has_ended(self):
        return self._file.read() == b""

    def leave(self):
        self.socket.shutdown(socket.SHUT_RDWR)
