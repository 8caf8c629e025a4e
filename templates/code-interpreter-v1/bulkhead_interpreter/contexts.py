"""Contexts: names for kernels, which outlast their processes."""

import os
import threading
import uuid

from . import Refusal, events, languages
from .process import Client, Ended, Process

MAX_CONTEXTS = 128


class Environment:
    """The variables that every context should have."""

    def __init__(self) -> None:
        self._inherited = dict(os.environ)
        self.sandbox: dict[str, str] = {}

    def now(self) -> dict[str, str]:
        return self._inherited | self.sandbox


class Context:
    def __init__(self, language: languages.Language, cwd: str, environment: Environment, folder: str) -> None:
        self.id = str(uuid.uuid4())
        self.language = language
        self.cwd = cwd
        self._environment = environment
        self._folder = folder
        self._lock = threading.Lock()  # guards these two, and is never held while a cell runs
        self._process: Process | None = None
        self._removed = False

    def describe(self) -> dict[str, str]:
        return {"id": self.id, "language": self.language.name, "cwd": self.cwd}

    def _current(self) -> Process:
        with self._lock:
            if self._removed:
                raise Ended("the context was removed")
            if self._process is None or self._process.stopped:
                self._process = Process(self.language, self.cwd, self._environment.now(), self._folder)
            return self._process

    def _stop(self, reason: str) -> None:
        with self._lock:
            if self._process:
                self._process.stop(reason)

    def start(self) -> None:
        try:
            self._current().await_start()
        except Ended as ended:
            raise Refusal(500, f"the context did not start: {ended}") from None

    def restart(self) -> None:
        self._stop("the context was restarted")
        self.start()

    def remove(self) -> None:
        with self._lock:
            self._removed = True
        self._stop("the context was removed")

    def execute(self, code: str, variables: dict[str, str], client: Client) -> None:
        try:
            while True:
                process = self._current()
                process.await_start()
                with process.turn:
                    if process.stopped:
                        continue  # while this cell was waiting
                    if cause := process.death():
                        process.stop(cause)
                        client.send(events.output("stderr", f"The context starts afresh, since {cause}.\n"))
                        continue
                    process.execute(code, self._environment.now(), variables, client)
                    return
        except Ended as ended:
            client.send(events.error("ContextEnded", f"{ended}; its variables are lost", ""))


class Contexts:
    def __init__(self, folder: str, generation: str) -> None:
        self.environment = Environment()
        self._folder = folder
        self._generation = generation
        self._home = os.getcwd()
        self._lock = threading.RLock()  # guards these two
        self._all: dict[str, Context] = {}
        self._defaults: dict[str, Context] = {}

    def all(self) -> list[Context]:
        with self._lock:
            return list(self._all.values())

    def find(self, name: str) -> Context:
        with self._lock:
            if name not in self._all:
                raise Refusal(404, f"there is no context {name[:100]!r}")
            return self._all[name]

    def _add(self, language: str | None, cwd: str) -> Context:
        context = Context(languages.find(language, self._generation), cwd, self.environment, self._folder)
        with self._lock:
            if len(self._all) >= MAX_CONTEXTS:
                raise Refusal(429, f"there are {MAX_CONTEXTS} contexts already; remove one")
            self._all[context.id] = context
        return context

    def default(self, language: str | None) -> Context:
        """Returns the context for cells that name none. Its first cell starts it."""
        name = languages.canonical(language)
        with self._lock:
            if name not in self._defaults or self._defaults[name].id not in self._all:
                self._defaults[name] = self._add(name, self._home)
            return self._defaults[name]

    def create(self, language: str | None, cwd: str | None) -> Context:
        cwd = os.path.join(self._home, cwd) if cwd else self._home
        if not os.path.isdir(cwd):
            raise Refusal(400, f"{cwd[:200]!r} is not a folder; make it first")
        context = self._add(language, cwd)
        try:
            context.start()
        except Refusal:
            self.remove(context.id)
            raise
        return context

    def remove(self, name: str) -> None:
        with self._lock:
            context = self.find(name)
            del self._all[name]
        context.remove()

    def close(self) -> None:
        for context in self.all():
            context.remove()
