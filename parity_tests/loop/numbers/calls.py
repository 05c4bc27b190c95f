"""This knows which modules are running."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module

from parity_tests.loop.inside.places import library_line, users_line
from parity_tests.loop.numbers.seen import Site
from parity_tests.loop.recording import Line


class Calls(threading.local):
    def __init__(self, *, notes_lines: bool) -> None:
        self.module: int | None = None  # the id of the innermost
        self.is_training = True  # the last outermost one was called with gradients
        self.no_grad_line: Line = None  # it calls the outermost one that runs without them
        self._notes_lines = notes_lines

    def run(self, call: Callable[[], Any], module: Module) -> Any:
        outer = self.module, self.no_grad_line
        if self.module is None:
            self.is_training = torch.is_grad_enabled()
        if self._notes_lines and not (torch.is_grad_enabled() or self.no_grad_line):
            self.no_grad_line = users_line()
        self.module = id(module)
        try:
            return call()
        finally:
            self.module, self.no_grad_line = outer

    def site(self) -> Site:
        return Site(self.module, users_line(), library_line())
