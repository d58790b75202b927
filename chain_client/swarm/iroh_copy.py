"""The iroh binding copies outgoing bytes one at a time, in Python. This makes it one `memmove`.

The names are private to the binding, so its version is pinned, and a test notices if they change.
"""

import ctypes
from typing import Any

from iroh import iroh_ffi


def _write(builder: Any, value: bytes) -> None:
    with builder._reserve(len(value)):
        start = ctypes.addressof(builder.rbuf.data.contents) + builder.rbuf.len
        ctypes.memmove(start, bytes(value), len(value))


def use_fast_copy() -> None:
    iroh_ffi._UniffiRustBufferBuilder.write = _write  # type: ignore[method-assign]
