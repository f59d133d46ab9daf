"""A server of the predictions route whose behaviour a test controls."""

import json
import socket
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support import free_port

ANSWER = {"predictions": [{"label": "tabby", "index": 281, "score": 0.9}]}


class Stub(ThreadingHTTPServer):
    """`behave(stub, number)` may sleep, and may return a status and a body of its own."""

    request_queue_size = 512

    def __init__(self, behave=lambda stub, number: time.sleep(0.01)):
        super().__init__(("127.0.0.1", free_port()), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.behave = behave
        self.files = []  # how many each request carried
        self.connections = []
        self.closed = threading.Event()
        self.lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def die(self):
        if not self.closed.is_set():
            self.closed.set()
            self.shutdown()
            self.socket.close()
            for connection in self.connections:
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)

    def handle_error(self, request, client_address):
        """A client that has gone is no news."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        super().setup()
        self.server.connections.append(self.connection)

    def do_POST(self):
        files = self.rfile.read(int(self.headers["Content-Length"])).count(b"Content-Disposition")
        with self.server.lock:
            self.server.files.append(files or 1)
            number = len(self.server.files)
        answer = json.dumps({"results": [ANSWER] * files} if files > 1 else ANSWER)
        status, body = self.server.behave(self.server, number) or (200, answer)
        self.send_response(status)
        self.send_header("Content-Length", str(len(body.encode())))
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass
