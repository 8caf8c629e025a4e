"""Gives each copy of a guest random numbers of its own, unless the user chose the seed.

The guest's agent writes a counter to a file before a copy's processes thaw. That write raises a
signal here, so the main thread reseeds before it runs another line, even in the middle of a cell.
"""

import ctypes
import fcntl
import functools
import gc
import os
import random
import secrets
import signal
import ssl
import struct
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy.random
import numpy.random.bit_generator

from . import read_generation

# From <sys/inotify.h> and <fcntl.h>.
IN_MODIFY = 2
F_SETOWN_EX = 15
F_OWNER_TID = 0

SIGNAL = signal.SIGRTMAX - 7
MAX_SAVED_STATES = 1024


class Entropy(int):
    """A seed that NumPy drew for itself, because it was given none."""

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (int(self),)


class Generators:
    def __init__(self, path: str) -> None:
        self._path = path
        self._generation = read_generation(path)
        # The instances of random.Random and NumPy's global one, while nobody has chosen their seeds.
        self._unseeded: weakref.WeakValueDictionary[int, random.Random] = weakref.WeakValueDictionary()
        self._numpy_is_unseeded = True
        # Hashes of their states. A library that saves one and puts it back has chosen nothing.
        self._saved: dict[int, None] = {}
        self._numpy_drew = False
        self._track_python()
        self._track_numpy()

    def _save(self, fingerprint: int) -> None:
        if len(self._saved) >= MAX_SAVED_STATES:
            del self._saved[next(iter(self._saved))]
        self._saved[fingerprint] = None

    def _track_python(self) -> None:
        def mark(generator: random.Random, is_unseeded: bool) -> None:
            if is_unseeded:
                self._unseeded[id(generator)] = generator
            else:
                self._unseeded.pop(id(generator), None)

        def seed(_: None, generator: random.Random, a: object = None, version: int = 2) -> None:
            mark(generator, a is None)

        def getstate(state: tuple[Any, ...], generator: random.Random) -> None:
            if id(generator) in self._unseeded:
                self._save(hash(state[1]))

        def setstate(_: None, generator: random.Random, state: tuple[Any, ...]) -> None:
            mark(generator, hash(tuple(state[1])) in self._saved)

        shared = random.random.__self__  # type: ignore[attr-defined]
        mark(shared, True)
        for observer in seed, getstate, setstate:
            observe(random.Random, observer)
            setattr(random, observer.__name__, getattr(shared, observer.__name__))

    def _track_numpy(self) -> None:
        def seed(_: None, seed: object = None) -> None:
            self._numpy_is_unseeded = seed is None

        def get_state(*_: object, **__: object) -> None:
            if self._numpy_is_unseeded:
                self._save(numpy_fingerprint())

        def set_state(*_: object, **__: object) -> None:
            self._numpy_is_unseeded = numpy_fingerprint() in self._saved

        def set_bit_generator(*_: object, **__: object) -> None:
            self._numpy_is_unseeded = False  # it now counts as one of the user's own

        def draw(bits: int) -> int:
            self._numpy_drew = True
            return Entropy(secrets.randbits(bits))

        for observer in seed, get_state, set_state, set_bit_generator:
            observe(numpy.random, observer)
        numpy.random.bit_generator.randbits = draw  # type: ignore[attr-defined]

    def watch(self) -> None:
        """Has a write to the file interrupt the main thread, which must be the caller."""
        if not os.path.exists(self._path):
            return
        libc = ctypes.CDLL(None, use_errno=True)
        watch = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if watch < 0 or libc.inotify_add_watch(watch, os.fsencode(self._path), IN_MODIFY) < 0:
            raise OSError(ctypes.get_errno(), f"cannot watch {self._path}: {os.strerror(ctypes.get_errno())}")

        def handle(*_: object) -> None:
            # An event that is left unread would hide the next.
            try:
                os.read(watch, 4096)
            except BlockingIOError:
                pass
            self.check()

        signal.signal(SIGNAL, handle)
        fcntl.fcntl(watch, fcntl.F_SETSIG, SIGNAL)
        fcntl.fcntl(watch, fcntl.F_SETFL, os.O_NONBLOCK | os.O_ASYNC)
        fcntl.fcntl(watch, F_SETOWN_EX, struct.pack("ii", F_OWNER_TID, threading.get_native_id()))
        handle()

    def check(self) -> None:
        """Reseeds if this is a new copy. Each cell starts with it, in case an earlier one took the signal."""
        generation = read_generation(self._path)
        if generation != self._generation:
            self.reseed()
            self._generation = generation  # only now, since an interrupt may cut the reseeding short

    def reseed(self) -> None:
        ssl.RAND_add(os.urandom(48), 48)
        for reference in self._unseeded.valuerefs():
            if (generator := reference()) is not None:
                random.Random.seed(generator)
        if self._numpy_is_unseeded:
            numpy.random.mtrand._rand.seed(numpy.frombuffer(os.urandom(32), numpy.uint32))
        if self._numpy_drew:
            reseed_numpy_objects()


def observe(owner: object, observer: Callable[..., None]) -> None:
    """After each call of the owner's function of the same name, the observer gets its result and its arguments."""
    original = getattr(owner, observer.__name__)

    @functools.wraps(original)
    def observed(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        observer(result, *args, **kwargs)
        return result

    # Pickle finds a function by these names.
    if not isinstance(owner, type):
        observed.__module__, observed.__qualname__ = owner.__name__, observer.__name__  # type: ignore[attr-defined]
    setattr(owner, observer.__name__, observed)


def numpy_fingerprint() -> int:
    key = numpy.random.get_bit_generator().state["state"].get("key")
    return hash(key.tobytes()) if key is not None else 0


def is_unseeded(bits: Any) -> bool:
    return isinstance(getattr(bits.seed_seq, "entropy", None), Entropy)


def reseed_numpy_objects() -> None:
    """They take no weak references, so this searches the heap."""
    kinds = {getattr(numpy.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64", "RandomState")}
    for item in [item for item in gc.get_objects() if type(item) in kinds]:
        if isinstance(item, numpy.random.RandomState):
            if is_unseeded(item._bit_generator):
                item.set_state(item._bit_generator.state)  # drops the normal deviate that it has in hand
        elif is_unseeded(item):
            item.__setstate__(type(item)().__getstate__())
