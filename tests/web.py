"""A web server of files. Like a server that checks signatures, it matches a URL byte for byte."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Web(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}
        self.statuses = {}  # by path, the errors to give before the file
        self.modified = "Mon, 01 Jan 2024 00:00:00 GMT"
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        status = 200 if self.path in self.server.files else 403
        if self.command == "GET" and self.server.statuses.get(self.path):
            status = self.server.statuses[self.path].pop()
        body = self.server.files[self.path] if status == 200 else b""
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Last-Modified", self.server.modified)
        self.send_header("Retry-After", "0")
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass
