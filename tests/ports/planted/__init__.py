"""Ports with one fault each, the named case that must catch it, and the rule to print for it."""

from dataclasses import dataclass

from tests.ports.planted import faithful


@dataclass(frozen=True)
class Fault:
    name: str
    case: str
    rule: str  # the case whose rule it is
    GradScaler: type = faithful.GradScaler
    autocast: type = faithful.autocast


def in_scaler(name, case, rule=None, **overrides):
    scaler = type("GradScaler", (faithful.GradScaler,), overrides)
    return Fault(name, case, rule or case, GradScaler=scaler)


def in_autocast(name, case, rule=None, **overrides):
    region = type("autocast", (faithful.autocast,), overrides)
    return Fault(name, case, rule or case, autocast=region)


def then(method, effect):
    """The method, followed by `effect(self, *arguments)`."""

    def both(self, *arguments, **keywords):
        method(self, *arguments, **keywords)
        effect(self, *arguments, *keywords.values())

    return both


def assign(target, **values):
    vars(target).update(values)
