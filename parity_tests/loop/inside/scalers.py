"""This reports the calls on the scalers of one run, and sets their first scale."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.amp.grad_scaler import GradScaler

from parity_tests.loop.inside.places import users_line
from parity_tests.loop.patching import wrap
from parity_tests.loop.recording import Conditions, Line
from python_ref import GradScaler as ReferenceScaler

_REPORTED = {"scale", "unscale_", "step", "update", "get_scale"}


class Scalers:
    """Methods are patched and not classes, so it does not matter how or when one was imported."""

    def __init__(self, conditions: Conditions, listener: Any) -> None:
        """The listener's `on_METHOD` gets the call to make, the scaler, and the arguments."""
        self._conditions, self._listener = conditions, listener
        self.made_at: dict[int, Line] = {}  # by the scaler's id
        self._patched: set[type] = set()
        self._calls: set[str] = set()
        self._started: dict[int, Any] = {}  # by id, and kept alive so that it stays theirs
        self._scales: set[float] = set()
        for base in (GradScaler, ReferenceScaler):
            self._patch(base)
            wrap(base, "__init__", self._construct)

    def is_inside(self, method: str) -> bool:
        return method in self._calls

    def number(self, scaler: Any) -> int:
        """From the first call of this on, the scaler is in use and its scale is left alone."""
        scaler.get_scale()
        self._started[id(scaler)] = scaler
        return list(self._started).index(id(scaler))

    def _get_scale(self, call: Callable[[], float], scaler: Any) -> float:
        """A scale that this run has seen before comes from one of its checkpoints, and stays."""
        if (
            self._conditions.scale
            and id(scaler) not in self._started
            and call() not in self._scales
        ):
            state = scaler.state_dict()
            if isinstance(scaler, ReferenceScaler):  # its guard would end the run unjudged
                scaler._set_guarded(False)
            backoff = self._conditions.backoff or state["backoff_factor"]
            is_halved = self._conditions.staggered and len(self._started) % 2
            first = self._conditions.scale / 2 if is_halved else self._conditions.scale
            scaler.load_state_dict(state | {"scale": first, "backoff_factor": backoff})
        self._scales.add(scale := call())
        return scale

    def _construct(self, original: Callable[..., None], scaler: Any, *args: Any, **kw: Any) -> None:
        self._patch(type(scaler))  # the loop may have defined a subclass just now
        original(scaler, *args, **kw)
        self.made_at[id(scaler)] = users_line()

    def _patch(self, kind: type[Any]) -> None:
        if kind not in self._patched:
            self._patched.add(kind)
            for method in _REPORTED & vars(kind).keys():
                wrap(kind, method, partial(self._report, method))
            for subclass in kind.__subclasses__():
                self._patch(subclass)

    def _report(
        self, method: str, original: Callable[..., Any], scaler: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        call = partial(original, scaler, *args, **kwargs)
        if method in self._calls:  # through super(), or for the parts of a list
            return call()
        if not scaler.is_enabled():
            self._listener.on_a_disabled_scaler()
            return call()
        self._calls.add(method)
        try:
            if method == "get_scale":
                return self._get_scale(call, scaler)
            return getattr(self._listener, f"on_{method}")(call, scaler, *args, **kwargs)
        finally:
            self._calls.remove(method)
