"""The scalers of one run: their calls are reported, and their first scale is the plan's."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.amp.grad_scaler import GradScaler

import python_ref
from parity_tests.loop.patches import Patches
from parity_tests.loop.trace import Plan

Listener = Callable[..., Any]  # takes the call to make, the scaler, and the call's arguments


class Scalers:
    """Methods are patched and not classes, so it does not matter how or when one was imported."""

    def __init__(self, plan: Plan, patches: Patches, listeners: dict[str, Listener]) -> None:
        self.has_met_a_disabled_one = False
        self._plan, self._patches = plan, patches
        self._listeners = listeners | {"get_scale": self._get_scale}
        self._patched: set[type] = set()
        self._calls: set[str] = set()
        self._started: dict[int, Any] = {}  # by id, and kept alive so that it stays theirs
        self._scales: set[float] = set()
        for base in (GradScaler, python_ref.GradScaler):
            self._patch(base)
            patches.wrap(base, "__init__", self._construct)

    def is_inside(self, method: str) -> bool:
        return method in self._calls

    def number(self, scaler: Any) -> int:
        """From the first call of this on, the scaler is in use and its scale is left alone."""
        scaler.get_scale()
        self._started[id(scaler)] = scaler
        return list(self._started).index(id(scaler))

    def _get_scale(self, call: Callable[[], float], scaler: Any) -> float:
        """A scale that this run has seen before comes from a checkpoint of its own, and stays."""
        if self._plan.scale and id(scaler) not in self._started and call() not in self._scales:
            state = scaler.state_dict()
            self._patches.callback(scaler.load_state_dict, state)  # it may outlive the run
            if isinstance(scaler, python_ref.GradScaler):  # its guard would end the run unjudged
                self._patches.callback(scaler._set_guarded, scaler._set_guarded(False))
            backoff = self._plan.backoff or state["backoff_factor"]
            is_halved = self._plan.staggered and len(self._started) % 2
            first = self._plan.scale / 2 if is_halved else self._plan.scale
            scaler.load_state_dict(state | {"scale": first, "backoff_factor": backoff})
        self._scales.add(scale := call())
        return scale

    def _construct(self, original: Callable[..., None], scaler: Any, *args: Any, **kw: Any) -> None:
        self._patch(type(scaler))  # the loop may have defined a subclass just now
        original(scaler, *args, **kw)

    def _patch(self, kind: type[Any]) -> None:
        if kind not in self._patched:
            self._patched.add(kind)
            for method in self._listeners.keys() & vars(kind).keys():
                self._patches.wrap(kind, method, partial(self._report, method))
            for subclass in kind.__subclasses__():
                self._patch(subclass)

    def _report(
        self, method: str, original: Callable[..., Any], scaler: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        call = partial(original, scaler, *args, **kwargs)
        if method in self._calls:  # through super(), or for the parts of a list
            return call()
        if not scaler.is_enabled():
            self.has_met_a_disabled_one = True
            return call()
        self._calls.add(method)
        try:
            return self._listeners[method](call, scaler, *args, **kwargs)
        finally:
            self._calls.remove(method)
