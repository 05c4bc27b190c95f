"""Ports with one fault each, and the named case that must catch it."""

from dataclasses import dataclass

from tests.planted import faithful


@dataclass(frozen=True)
class Fault:
    name: str
    case: str
    GradScaler: type = faithful.GradScaler
    autocast: type = faithful.autocast


def in_scaler(name, case, **overrides):
    return Fault(name, case, GradScaler=type("GradScaler", (faithful.GradScaler,), overrides))


def in_autocast(name, case, **overrides):
    return Fault(name, case, autocast=type("autocast", (faithful.autocast,), overrides))


def then(method, effect):
    """The method, followed by `effect(self, *arguments)`."""

    def both(self, *arguments, **keywords):
        method(self, *arguments, **keywords)
        effect(self, *arguments, *keywords.values())

    return both


def assign(target, **values):
    vars(target).update(values)
