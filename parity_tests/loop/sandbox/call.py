"""A thread of the run has stopped before a system call, which we may now read and change."""

import ctypes
import os
import platform
import struct
from collections.abc import Callable
from errno import EFAULT, ENAMETOOLONG

from parity_tests.loop.sandbox.kernel import error, ptrace

IS_ARM = platform.machine() == "aarch64"

# These are places in the kernel's array of registers.
_COUNT, _NUMBER, _RESULT, _STACK = (34, 8, 0, 31) if IS_ARM else (27, 15, 10, 19)
_ARGUMENTS = (0, 1, 2, 3, 4, 5) if IS_ARM else (14, 13, 12, 7, 9, 8)

_GET_REGISTERS, _SET_REGISTERS, _GENERAL, _ARM_NUMBER = 0x4204, 0x4205, 1, 0x404
_RED_ZONE = 128  # a function may use this much below the stack pointer
_USUAL_PATH, _LONGEST_PATH = 256, 4096

Words = ctypes.Array[ctypes.c_uint64]
_Registers = ctypes.c_uint64 * _COUNT


class Call:
    """This is one system call. `memory` is an open descriptor of the thread's memory."""

    def __init__(self, thread: int, memory: int) -> None:
        self.thread = thread
        self._memory = memory
        self._registers = _Registers()
        self._transfer(_GET_REGISTERS, self._registers)
        self._original = _Registers.from_buffer_copy(self._registers)
        self._free: int = self._original[_STACK] - _RED_ZONE
        self._is_changed = self._is_answered = False
        self.number: int = self._original[_NUMBER]
        self.on_success: Callable[[], None] | None = None

    def __getitem__(self, index: int) -> int:
        value: int = self._original[_ARGUMENTS[index]]
        return value

    def __setitem__(self, index: int, value: int | bytes) -> None:
        """Replaces an argument. Bytes are put on the thread's stack, and passed by address."""
        self._registers[_ARGUMENTS[index]] = self.push(value) if isinstance(value, bytes) else value
        self._is_changed = True

    def integer(self, index: int) -> int:
        """Returns an argument whose type in C is `int`."""
        return ctypes.c_int(self[index]).value

    def string(self, index: int) -> bytes:
        for size in (_USUAL_PATH, _LONGEST_PATH):
            text, end, _ = self.read(self[index], size).partition(b"\0")
            if end:
                return text
        raise error(ENAMETOOLONG)

    def read(self, address: int, size: int) -> bytes:
        try:
            return os.pread(self._memory, size, address)
        except (OSError, OverflowError):
            raise error(EFAULT) from None

    def write(self, address: int, data: bytes) -> None:
        try:
            os.pwrite(self._memory, data, address)
        except (OSError, OverflowError):
            raise error(EFAULT) from None

    def push(self, data: bytes) -> int:
        """Returns the address of a copy that ends in a zero, and lasts as long as the call."""
        self._free = (self._free - len(data) - 1) & ~15
        self.write(self._free, data + b"\0")
        return self._free

    def become(self, number: int, *arguments: int | bytes) -> None:
        """Makes another call in the place of this one."""
        for index, value in enumerate(arguments):
            self[index] = value
        if IS_ARM:
            self._transfer(_SET_REGISTERS, (ctypes.c_uint64 * 1)(number), _ARM_NUMBER)
        else:
            self._registers[_NUMBER] = number

    def answer(self, result: int) -> None:
        """Skips the call, and gives the thread this result."""
        self._registers[:] = list(self._original)
        self.become(-1)
        self._registers[_RESULT] = result
        self._is_changed = self._is_answered = True

    def begin(self) -> bool:
        """Applies the changes, and returns whether `end` must be called after the call."""
        if self._is_changed:
            self._transfer(_SET_REGISTERS, self._registers)
        return not self._is_answered and (self._is_changed or self.on_success is not None)

    def end(self) -> None:
        """Puts the arguments back, since compiled code and a restart of the call rely on them."""
        self._transfer(_GET_REGISTERS, self._registers)
        result = self._registers[_RESULT]
        if self._is_changed:
            self._registers[:] = list(self._original)
            self._registers[_RESULT] = result
            self._transfer(_SET_REGISTERS, self._registers)
        if self.on_success and ctypes.c_long(result).value >= 0:
            self.on_success()

    def _transfer(self, request: int, words: Words, kind: int = _GENERAL) -> None:
        vector = struct.pack("PN", ctypes.addressof(words), ctypes.sizeof(words))
        ptrace(request, self.thread, kind, vector)
