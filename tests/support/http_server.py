"""A small HTTP server on loopback that records requests and injects faults."""

import hashlib
import re
import sys
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from json import dumps
from urllib.parse import unquote, urlsplit


@dataclass
class Request:
    method: str
    path: str
    query: str
    headers: object
    body: bytes
    #: How many bytes of body the reply had.
    sent: int = 0


@dataclass
class Reply:
    status: int = 200
    body: bytes = b""
    headers: dict = field(default_factory=dict)
    #: Close the connection after this many bytes of the body. -1 closes it before the status line.
    drop_after: int | None = None

    @classmethod
    def json(cls, value, status=200, headers=None):
        return cls(status, dumps(value).encode(), {"Content-Type": "application/json", **(headers or {})})


def serve_bytes(request, data, headers=None):
    """Reply with `data`, or with the range of it that was asked for."""
    headers = {"ETag": f'"{hashlib.sha1(data).hexdigest()}"', **(headers or {})}
    match = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", ""))
    if not match:
        return Reply(200, data, headers)
    first, last = int(match[1]), min(int(match[2] or len(data)), len(data) - 1)
    if first >= len(data):
        return Reply(416, b"", {"Content-Range": f"bytes */{len(data)}"})
    headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
    return Reply(206, data[first : last + 1], headers)


class LoopbackServer:
    """A context manager. `route` adds a handler, which takes the request and the pattern's groups."""

    def __init__(self):
        self.requests = []
        self._routes = []
        self._faults = []
        self._lock = threading.Lock()

    def route(self, methods, pattern, handler):
        """Later routes win."""
        self._routes.insert(0, (methods.split(), re.compile(pattern), handler))

    def inject(self, fault, *, path="", times=float("inf"), method="GET"):
        """Answer the next `times` requests whose path holds `path` with `fault(request, honest_handler)`."""
        self._faults.append([fault, path, method, times])

    def bytes_sent(self, path=""):
        return sum(request.sent for request in self.requests if path in request.path)

    def __enter__(self):
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.answer = self._answer
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self._thread = threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
        self._thread.join()

    def _answer(self, request):
        with self._lock:
            self.requests.append(request)
            due = next((f for f in self._faults if f[1] in request.path and f[2] == request.method and f[3]), None)
            if due:
                due[3] -= 1
        return due[0](request, self._dispatch) if due else self._dispatch(request)

    def _dispatch(self, request):
        for methods, pattern, handler in self._routes:
            if request.method in methods and (match := pattern.fullmatch(request.path)):
                return handler(request, *(group and unquote(group) for group in match.groups()))
        return Reply(404)


class WebServer(LoopbackServer):
    """Serves `files`, a mapping from paths to bytes, and lists nothing."""

    def __init__(self):
        super().__init__()
        self.files = {}
        self.route("GET HEAD", "/(.*)", self._file)

    def put(self, path, data):
        self.files[path] = data

    def _file(self, request, path):
        return serve_bytes(request, self.files[path]) if path in self.files else Reply(404)


def status(code, **headers):
    return lambda request, honest: Reply(code, b"", {key.replace("_", "-"): v for key, v in headers.items()})


def drop_connection(request, honest):
    return Reply(drop_after=-1)


def drop_in_body(request, honest):
    reply = honest(request)
    reply.drop_after = len(reply.body) // 2
    return reply


def short_body(request, honest):
    """Half of the body, with a Content-Length to match."""
    reply = honest(request)
    reply.body = reply.body[: len(reply.body) // 2]
    return reply


def ignore_range(request, honest):
    del request.headers["Range"]
    return honest(request)


def shift_range(request, honest):
    """As many bytes as were asked for, from the start of the file."""
    first, last = map(int, re.findall(r"\d+", request.headers["Range"]))
    request.headers.replace_header("Range", f"bytes=0-{last - first}")
    return honest(request)


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # Clients hang up on replies that they refuse.
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _serve(self):
        parts = urlsplit(self.path)
        request = Request(self.command, parts.path, parts.query, self.headers, self._body())
        reply = self.server.answer(request)
        self.close_connection = True
        if reply.drop_after == -1:
            return
        body = b"" if self.command == "HEAD" else reply.body[: reply.drop_after]
        request.sent = len(body)
        self.send_response(reply.status)
        for name, value in {
            "Content-Length": len(reply.body),
            "Connection": "close",
            **reply.headers,
        }.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = _serve

    def _body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def log_message(self, *_):
        pass
