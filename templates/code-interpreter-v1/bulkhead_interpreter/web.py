"""The HTTP API. A connection has one request, and a thread of its own."""

import base64
import json
import os
import socket
import socketserver
import threading
from http.server import BaseHTTPRequestHandler
from typing import Any

from . import Refusal
from .contexts import Contexts
from .events import Event

MAX_BODY = 32 << 20
MAX_CONNECTIONS = 256
MAX_NAME = 4096
# With more than these, Linux would start no program from the cell.
MAX_VARIABLE = (128 << 10) - 1
MAX_VARIABLES = 1 << 20
# How long a client may stall while it sends its request or takes the output, in seconds.
PATIENCE = 300


def text(body: dict[str, Any], field: str, limit: int = MAX_NAME) -> str | None:
    value = body.get(field)
    if value is not None and (not isinstance(value, str) or len(value) > limit):
        raise Refusal(400, f"{field} must be a string of at most {limit} characters")
    return value


def variables(body: dict[str, Any]) -> dict[str, str]:
    given = body.get("env_vars")
    if given is None:
        return {}
    if not isinstance(given, dict):
        raise Refusal(400, "env_vars must be an object of strings")
    total = 0
    for name, value in given.items():
        if not isinstance(value, str) or not name or "=" in name or "\0" in name + value:
            raise Refusal(400, f"the variable {name[:40]!r} needs a name with no '=' and a string as its value, with no NUL")
        size = len(f"{name}={value}".encode())
        total += size
        if size > MAX_VARIABLE or total > MAX_VARIABLES:
            raise Refusal(413, f"a variable may have {MAX_VARIABLE} bytes, and all of them {MAX_VARIABLES}; use a file")
    return given


class Stream:
    """The response to an execution: a line of JSON for each event. It is a `process.Client`."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._pending = bytearray()
        self.gone = False

    def fileno(self) -> int:
        return self._connection.fileno()

    def check(self) -> None:
        """Notes whether the client has hung up. The connection must be readable."""
        try:
            self.gone |= not self._connection.recv(1 << 16)
        except OSError:
            self.gone = True

    def send(self, event: Event) -> None:
        # Only ASCII, since the Python SDK also splits lines at Unicode's other line ends.
        self._pending += json.dumps(event).encode() + b"\n"
        if len(self._pending) > 1 << 16:
            self.flush()

    def flush(self, last: bool = False) -> None:
        chunk = b"%x\r\n%b\r\n" % (len(self._pending), self._pending) if self._pending else b""
        self._pending.clear()
        if last:
            chunk += b"0\r\n\r\n"
        if chunk and not self.gone:
            try:
                self._connection.sendall(chunk)
            except OSError:
                self.gone = True


class Handler(BaseHTTPRequestHandler):
    server: "Server"
    protocol_version = "HTTP/1.1"
    timeout = PATIENCE
    disable_nagle_algorithm = True

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def serve(self) -> None:
        self.close_connection = True
        try:
            body = self.read_body()
            self.read_environment()
            self.route(body)
        except Refusal as refusal:
            self.reply(refusal.status, "text/plain; charset=utf-8", str(refusal).encode(errors="replace"))
        except UnicodeError:
            self.reply(400, "text/plain", b"the request has text that is not valid Unicode")

    do_GET = do_POST = do_DELETE = serve

    def route(self, body: dict[str, Any]) -> None:
        contexts = self.server.contexts
        answer: object = None
        match [self.command, *self.path.partition("?")[0].strip("/").split("/")]:
            case ["POST", "execute"]:
                self.execute(body)
                return
            case ["GET", "health"]:
                answer = "OK"
            case ["GET", "contexts"]:
                answer = [context.describe() for context in contexts.all()]
            case ["POST", "contexts"]:
                answer = contexts.create(text(body, "language"), text(body, "cwd")).describe()
            case ["POST", "contexts", name, "restart"]:
                contexts.find(name).restart()
            case ["DELETE", "contexts", name]:
                contexts.remove(name)
            case _:
                raise Refusal(404, f"the interpreter has no {self.command} {self.path[:100]!r}")
        self.reply(200, "application/json", json.dumps(answer).encode())

    def execute(self, body: dict[str, Any]) -> None:
        code, name, language = text(body, "code", MAX_BODY), text(body, "context_id"), text(body, "language")
        given = variables(body)
        if code is None:
            raise Refusal(400, "the request has no code")
        if name and language:
            raise Refusal(400, "give a context or a language, not both")
        contexts = self.server.contexts
        context = contexts.find(name) if name else contexts.default(language)
        context.language.check_variables(given)

        # The head goes at once, since the SDKs wait for it less long than for the output.
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: application/x-ndjson\r\nTransfer-Encoding: chunked\r\nConnection: close\r\n\r\n")
        stream = Stream(self.connection)
        context.execute(code, given, stream)
        stream.flush(last=True)

    def reply(self, status: int, kind: str, content: bytes) -> None:
        self.send_response_only(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(content)

    def read_environment(self) -> None:
        """The daemon sends the sandbox's variables, which this process is too old to have inherited."""
        lines = self.headers.get_all("Bulkhead-Environment")
        if lines is None:
            return
        try:
            entries = os.fsdecode(base64.b64decode("".join(lines), validate=True)).split("\0")
        except ValueError:
            raise Refusal(400, "Bulkhead-Environment is not base64") from None
        pairs = (entry.partition("=") for entry in entries)
        self.server.contexts.environment.sandbox = {name: value for name, _, value in pairs if name}

    def read_body(self) -> dict[str, Any]:
        if self.headers.get("Transfer-Encoding", "").lower() == "chunked":
            content = bytearray()
            while chunk := self.read_part(self.rfile.readline(100).decode("latin-1").partition(";")[0], 16, len(content)):
                content += chunk
                self.rfile.readline(2)
        else:
            content = bytearray(self.read_part(self.headers.get("Content-Length", "0"), 10, 0))
        if not content:
            return {}
        # A page in a browser inside the guest can post other types with no leave.
        if self.headers.get_content_type() != "application/json":
            raise Refusal(415, "send Content-Type: application/json")
        try:
            body = json.loads(content)
        except (ValueError, RecursionError) as error:
            raise Refusal(400, f"the body is not JSON: {error}") from None
        if not isinstance(body, dict):
            raise Refusal(400, "the body must be a JSON object")
        return body

    def read_part(self, length: str, base: int, so_far: int) -> bytes:
        try:
            size = int(length, base)
        except ValueError:
            size = -1
        if size < 0:
            raise Refusal(400, f"{length[:40]!r} is not a length")
        if so_far + size > MAX_BODY:
            raise Refusal(413, f"a request may have {MAX_BODY} bytes; put data in a file")
        part = self.rfile.read(size)
        if len(part) < size:
            raise Refusal(400, "the body ends early")
        return part


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = MAX_CONNECTIONS

    def __init__(self, port: int, contexts: Contexts) -> None:
        super().__init__(("127.0.0.1", port), Handler)
        self.port: int = self.socket.getsockname()[1]
        self.contexts = contexts
        self._room = threading.BoundedSemaphore(MAX_CONNECTIONS)

    def finish_request(self, request: Any, client_address: Any) -> None:
        admitted = self._room.acquire(blocking=False)
        try:
            if admitted:
                super().finish_request(request, client_address)
            else:
                request.sendall(b"HTTP/1.1 429 Too Many Requests\r\n\r\nthe interpreter takes %d requests at once" % MAX_CONNECTIONS)
            # Closing with input unread would reset the connection, and lose a refusal.
            request.shutdown(socket.SHUT_WR)
            request.settimeout(1)
            while request.recv(1 << 16):
                pass
        except OSError:
            pass  # the client has gone
        finally:
            if admitted:
                self._room.release()
