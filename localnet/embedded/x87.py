"""Running a program in LiteSVM leaves this thread's x87 stack full.

The next `long double` arithmetic then gives NaN, whoever does it: NumPy's `%` and SQLite's parser both do.
"""

import ctypes
import platform

_REGISTERS = 8
# The caller of a function that is declared to return a long double pops a register. Any harmless one will do.
_pop = ctypes.CFUNCTYPE(ctypes.c_longdouble)(("getpid", ctypes.CDLL(None)))


def empty_x87_stack() -> None:
    if platform.machine() == "x86_64":
        for _ in range(_REGISTERS):
            _pop()
