"""One kernel's process, and the client's side of Jupyter's protocol (version 5.3)."""

import contextlib
import hmac
import json
import os
import select
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
from pathlib import Path
from typing import Any, Protocol

import zmq

from . import MAX_BACKLOG, events, read_generation
from .languages import Changes, Language

# In seconds.
START_WITHIN = 300
# A cell may catch an interrupt, and one that comes as it starts can be lost.
INTERRUPT_EVERY = 5
# A kernel drops messages that wait too long, and the one that says that it is idle may be among them.
QUIET_AFTER_REPLY = 30

CHANNELS = ["shell", "iopub", "stdin", "control", "hb"]
# Loopback, but not the address at which the daemon lets visitors reach a guest's ports.
KERNEL_ADDRESS = "127.0.0.2"
DELIMITER = b"<IDS|MSG>"


class Ended(Exception):
    """The process is gone, or never started. The text says why."""


class Client(Protocol):
    """Whoever waits for a cell's output."""

    gone: bool

    def fileno(self) -> int: ...
    def check(self) -> None: ...
    def send(self, event: events.Event) -> None: ...
    def flush(self) -> None: ...


def parse(frame: bytes) -> Any:
    return json.loads(frame.decode(errors="replace"), parse_constant=lambda _: None)


def is_readable(fd: int) -> bool:
    poll = select.poll()
    poll.register(fd, select.POLLIN)
    return bool(poll.poll(0))


def free_ports() -> list[int]:
    with contextlib.ExitStack() as held:
        return [held.enter_context(socket.create_server((KERNEL_ADDRESS, 0))).getsockname()[1] for _ in CHANNELS]


class Process:
    def __init__(self, language: Language, cwd: str, environment: dict[str, str], parent_folder: str) -> None:
        # Held through a cell. It guards the sockets, _environment and _generation.
        self.turn = threading.Lock()
        # Why it was stopped, once it has been.
        self.stopped = ""
        self._language = language
        self._environment = environment
        self._generation = read_generation(language.generation)
        self._started = False
        self._requests = 0
        self._stopping = threading.Lock()
        # Our own kernel is on Unix sockets, and can do without signatures.
        self._key = "" if language.is_ours else os.urandom(16).hex()
        try:
            with contextlib.ExitStack() as undo:
                os.makedirs(parent_folder, 0o700, exist_ok=True)  # a cell may have emptied /tmp
                self._folder = Path(tempfile.mkdtemp(dir=parent_folder))
                undo.callback(shutil.rmtree, self._folder, ignore_errors=True)
                self._launch(cwd, undo)
                self._shell = undo.enter_context(self._connect(zmq.DEALER, "shell"))
                self._control = undo.enter_context(self._connect(zmq.DEALER, "control"))
                self._iopub = undo.enter_context(self._connect(zmq.SUB, "iopub"))
                self._iopub.subscribe(b"")
                self._undo = undo.pop_all()
        except (OSError, ValueError, zmq.ZMQError) as error:
            raise Ended(f"its kernel cannot be started: {error}") from None

    def _launch(self, cwd: str, undo: contextlib.ExitStack) -> None:
        connection = self._folder / "connection.json"
        if self._language.transport == "ipc":
            address, ports = str(self._folder / "s"), list(range(1, len(CHANNELS) + 1))
            self._endpoints = [f"ipc://{address}-{port}" for port in ports]
        else:
            address, ports = KERNEL_ADDRESS, free_ports()
            self._endpoints = [f"tcp://{address}:{port}" for port in ports]
        settings = {"transport": self._language.transport, "ip": address, "key": self._key, "signature_scheme": "hmac-sha256"}
        connection.write_text(json.dumps(settings | {f"{name}_port": port for name, port in zip(CHANNELS, ports)}))
        with open(self._folder / "log", "wb") as log:
            self._child = subprocess.Popen(
                [word.replace("{connection_file}", str(connection)) for word in self._language.argv],
                env=self._environment | self._language.env | {"JPY_PARENT_PID": str(os.getpid())},
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=log,
                start_new_session=True,
            )
        undo.callback(self._child.wait)
        undo.callback(self._signal, signal.SIGKILL)
        self._pidfd = os.pidfd_open(self._child.pid)
        undo.callback(os.close, self._pidfd)
        # When memory runs out a kernel should go, and not the server that can report it.
        with contextlib.suppress(OSError):
            Path(f"/proc/{self._child.pid}/oom_score_adj").write_text("500")

    def _connect(self, kind: int, channel: str) -> zmq.Socket[bytes]:
        end = zmq.Context.instance().socket(kind)
        end.linger = 0
        end.reconnect_ivl = 20
        end.connect(self._endpoints[CHANNELS.index(channel)])
        return end

    def _signal(self, number: int) -> None:
        # The process is reaped only after the last signal, so its ID is still its own.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._child.pid, number)

    def stop(self, reason: str) -> None:
        """Kills it, and does not wait for the cell that it may be running."""
        with self._stopping:
            if self.stopped:
                return
            self.stopped = reason
            self._signal(signal.SIGKILL)
        threading.Thread(target=self._release, daemon=True).start()

    def _release(self) -> None:
        with self.turn:
            self._undo.close()

    def death(self) -> str:
        """Says how the process ended, if it has. It needs the turn."""
        status = os.waitid(os.P_PID, self._child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if status is None:
            return ""
        if status.si_code == os.CLD_EXITED:
            return f"its kernel exited with status {status.si_status}"
        if status.si_status == signal.SIGKILL:
            return "its kernel was killed, as happens when the sandbox runs out of memory"
        return f"its kernel died of signal {status.si_status} ({signal.strsignal(status.si_status)})"

    def _send(self, channel: zmq.Socket[bytes], kind: str, content: dict[str, Any], metadata: dict[str, Any]) -> str:
        self._requests += 1
        name = f"request-{self._requests}"
        header = {"msg_id": name, "msg_type": kind, "session": "interpreter", "username": "", "version": "5.3"}
        if not self._language.is_ours:  # ours needs none, and is slow to parse one
            header["date"] = time.strftime("%Y-%m-%dT%H:%M:%S.000000Z", time.gmtime())
        parts = [json.dumps(part).encode() for part in (header, {}, metadata, content)]
        signature = hmac.digest(self._key.encode(), b"".join(parts), "sha256").hex() if self._key else ""
        channel.send_multipart([DELIMITER, signature.encode(), *parts])
        return name

    def _receive(self, channel: zmq.Socket[bytes], requests: list[str]) -> tuple[str, dict[str, Any]]:
        """Returns a message's type and content. The type is empty if it belongs to none of the requests."""
        frames = channel.recv_multipart()
        with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
            header, parent, _, content = frames[frames.index(DELIMITER) + 2 :][:4]
            if parse(parent)["msg_id"] in requests:
                return parse(header)["msg_type"], dict(parse(content))
        return "", {}

    def await_start(self) -> None:
        if self._started:
            return
        with self.turn:
            deadline = time.monotonic() + START_WITHIN
            while not self._started:
                if self.stopped:
                    raise Ended(self.stopped)
                if cause := self.death():
                    with contextlib.suppress(OSError), open(self._folder / "log", "rb") as log:
                        log.seek(max(0, log.seek(0, os.SEEK_END) - 2000))
                        cause += ": " + log.read().decode(errors="replace")
                    self.stop(cause)
                elif time.monotonic() > deadline:
                    self.stop(f"its kernel did not answer in {START_WITHIN} s")
                else:
                    self._started = self._answers()

    def _answers(self) -> bool:
        """A kernel loses what it publishes until our subscription has reached it."""
        if self._requests == 0:
            self._send(self._shell, "kernel_info_request", {}, {})
        if not self._shell.poll(100):
            return False
        self._shell.recv_multipart()
        if self._iopub.poll(100):
            return True
        self._send(self._shell, "kernel_info_request", {}, {})
        return False

    def execute(self, code: str, environment: dict[str, str], variables: dict[str, str], client: Client) -> None:
        """Runs a cell in the sandbox's environment, with some variables of its own. It needs the turn."""
        if is_readable(client.fileno()):
            client.check()
        if client.gone:
            return
        self._discard_backlog()
        # Only what differs is set, so that a cell's own changes last.
        changes: Changes = {name: environment.get(name) for name, _ in environment.items() ^ self._environment.items()}
        self._environment = environment
        if self._language.is_ours:
            self._run(code, client, {"environment": changes, "variables": variables})
            return
        if (generation := read_generation(self._language.generation)) != self._generation:
            self._generation = generation
            self._run(self._language.reseed, None, {})
        self._assign(changes | variables)
        self._run(code, client, {})
        self._assign({name: environment.get(name) for name in variables})

    def _discard_backlog(self) -> None:
        """What threads have printed since the last cell could leave no room for this one's output."""
        for _ in range(MAX_BACKLOG):
            if not self._iopub.poll(0):
                return
            self._iopub.recv_multipart()

    def _assign(self, changes: Changes) -> None:
        if not changes or not self._language.assign:
            return
        try:
            code = self._language.assign(changes, self._folder / "variables")
        except OSError as error:
            self.stop(f"its variables cannot be set: {error}")
            raise Ended(self.stopped) from None
        self._run(code, None, {})

    def _interrupt(self) -> None:
        if self._language.interrupts_by_message:
            self._send(self._control, "interrupt_request", {}, {})
        else:
            self._signal(signal.SIGINT)

    def _submit(self, code: str, silent: bool, metadata: dict[str, Any]) -> str:
        cell = {"code": code, "silent": silent, "store_history": not silent, "user_expressions": {}}
        return self._send(self._shell, "execute_request", cell | {"allow_stdin": False, "stop_on_error": False}, metadata)

    def _run(self, code: str, client: Client | None, metadata: dict[str, Any]) -> None:
        """Relays a cell's messages until the kernel is idle. With no client, it leaves no trace."""
        requests = [self._submit(code, client is None, metadata)]
        poller = zmq.Poller()
        for source in self._iopub, self._shell, self._pidfd:
            poller.register(source, zmq.POLLIN)
        if client:
            poller.register(client.fileno(), zmq.POLLIN)
        running = replied = False
        next_interrupt = 0.0

        while True:
            if client and not poller.poll(0):
                client.flush()
            wait = QUIET_AFTER_REPLY if replied else None
            if client and client.gone:
                poller.register(client.fileno(), 0)
                if running and not replied:
                    if time.monotonic() >= next_interrupt:
                        self._interrupt()
                        next_interrupt = time.monotonic() + INTERRUPT_EVERY
                    wait = INTERRUPT_EVERY
            ready = dict(poller.poll(wait and wait * 1000))

            if client and client.fileno() in ready:
                client.check()
            if self._shell in ready:
                replied |= self._receive(self._shell, requests)[0] == "execute_reply"
            if self._iopub in ready:
                kind, content = self._receive(self._iopub, requests)
                is_idle = kind == "status" and content.get("execution_state") == "idle"
                if kind == "flushed" or is_idle and not (client and self._language.flush):
                    return
                if is_idle and len(requests) == 1:
                    requests.append(self._submit(self._language.flush, True, {}))
                if kind == "execute_input":
                    if running:
                        continue  # it is the flush's
                    running = True
                if client and (event := events.translate(kind, content)):
                    if self._language.quotes_strings:
                        events.unquote(event)
                    client.send(event)
            elif self._pidfd in ready:
                self.stop(self.death())
                raise Ended(self.stopped)
            elif replied and not ready:
                return
