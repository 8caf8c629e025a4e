"""A code interpreter for E2B's SDKs, on Jupyter's kernels.

It runs inside a guest, listens on loopback and trusts whoever reaches it: the daemon decides who may.

The server's process has `web`, `contexts`, `process`, `languages` and `events`. Each Python
context is a process with `kernel`, `generators`, `results` and `charts`.

Locks are taken in this order: `Process.turn`, `Contexts._lock`, `Context._lock`.
"""

# How many messages of a kernel's may wait for a slow client. ZeroMQ drops the rest, by default after 1,000.
MAX_BACKLOG = 100_000


class Refusal(Exception):
    """A request that cannot be served, with its HTTP status."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def read_generation(path: str) -> bytes:
    """Returns the counter that the guest's agent advances in each copy. Outside a guest there is none."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(4)
    except FileNotFoundError:
        return b""
