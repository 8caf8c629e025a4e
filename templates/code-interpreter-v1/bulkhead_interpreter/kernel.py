"""A Python context: Jupyter's kernel, with a cell's variables, richer results and fresh generators."""

import sys

from .generators import Generators

# This comes before the other imports, to see the generators that they make.
generators = Generators(sys.argv[2])

import gc
import logging
import os
import signal
from typing import Any

import zmq
from ipykernel.ipkernel import IPythonKernel
from ipykernel.kernelapp import IPKernelApp
from traitlets.config import Config

from . import MAX_BACKLOG, results


def assign(changes: dict[str, str | None]) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def interrupt(*_: object) -> None:
    """A copy's cell has lost its client and is interrupted at once, which must not leave the reseeding half done."""
    __tracebackhide__ = True
    generators.check()
    raise KeyboardInterrupt


class Kernel(IPythonKernel):
    _execute_sleep = 0.0  # it orders the reply after the output, which the server does not need
    _is_spent = False

    def __init__(self, **kwargs: Any) -> None:
        # Loading the debugger takes longer than all the rest, and nothing can reach it.
        sys.modules["debugpy"] = None  # type: ignore[assignment]
        super().__init__(**kwargs)
        del sys.modules["debugpy"]
        results.install(self.shell)

    def pre_handler_hook(self) -> None:
        self.saved_sigint_handler = signal.signal(signal.SIGINT, interrupt)

    async def execute_request(self, stream: Any, ident: Any, parent: dict[str, Any]) -> None:
        generators.check()
        metadata = parent["metadata"]
        assign(metadata.pop("environment", {}))
        own = metadata.pop("variables", {})
        before = {name: os.environ.get(name) for name in own}
        try:
            assign(own)
            await super().execute_request(stream, ident, parent)
        finally:
            assign(before)
        if self._is_spent:
            self._is_spent = False
            self.shell.reset()
            generators.reseed()
            gc.collect()
            # A collection would write to every object's page, and each copy would then own them all.
            gc.freeze()

    def start_afresh(self) -> None:
        """Forgets the cells so far once this one ends, and keeps what they imported."""
        self._is_spent = True


class Application(IPKernelApp):
    def init_iopub(self, context: zmq.Context[Any]) -> None:
        context.sndhwm = MAX_BACKLOG
        super().init_iopub(context)

    def init_io(self) -> None:
        # The log is for a failed start. From here on it would get a copy of all that programs write.
        with open(os.devnull, "wb") as nothing:
            os.dup2(nothing.fileno(), 2)
        super().init_io()


def main() -> None:
    config = Config()
    config.HistoryManager.enabled = False
    config.InteractiveShell.colors = "nocolor"
    config.InteractiveShell.display_page = True
    application = Application.instance(config=config, kernel_class=Kernel)
    application.initialize(["-f", sys.argv[1]])
    application.log.setLevel(logging.WARNING)  # or it makes a record of each message, only to drop it
    generators.watch()
    application.start()


main()
