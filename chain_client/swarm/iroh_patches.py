"""Two patches to iroh's generated binding.

The names are private to the binding, so its version is pinned, and tests notice if they change.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from queue import SimpleQueue
from threading import Thread
from typing import Any

from iroh import iroh_ffi

_Finalizer = Callable[[Any], None]


@cache
def patch_binding() -> None:
    iroh_ffi._UniffiRustBufferBuilder.write = _write  # type: ignore[method-assign]
    _free_in_a_thread()


def _write(builder: Any, value: bytes) -> None:
    """The binding copies outgoing bytes one at a time, in Python."""
    with builder._reserve(len(value)):
        start = ctypes.addressof(builder.rbuf.data.contents) + builder.rbuf.len
        ctypes.memmove(start, bytes(value), len(value))


def _free_in_a_thread() -> None:
    """iroh wakes Python while it holds a connection's lock, and freeing a stream takes that lock.

    So a garbage collection that starts in such a wake-up would stop the whole process for good.
    """
    to_free = SimpleQueue[tuple[_Finalizer, object]]()  # the one queue that a finalizer may use

    def defer(free: _Finalizer) -> _Finalizer:
        return lambda wrapper: to_free.put((free, wrapper))

    def keep_freeing() -> None:
        while True:
            free, wrapper = to_free.get()
            free(wrapper)  # Python finalizes an object only once, even one that is revived like this
            del wrapper

    for kind in list(vars(iroh_ffi).values()):
        if isinstance(kind, type) and {"__del__", "_uniffi_clone_handle"} <= vars(kind).keys():
            kind.__del__ = defer(kind.__del__)  # type: ignore[attr-defined]
    Thread(target=keep_freeing, name="iroh finalizers", daemon=True).start()
