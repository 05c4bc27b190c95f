"""Tells torch's own classes from ports of them, since torch with itself shows nothing."""

from inspect import isfunction


def adds_nothing(instance: object, original: type) -> bool:
    """Whether all its methods are the original's: through an alias, a subclass or a wrapper."""
    methods = {
        name: m for name, m in vars(original).items() if isfunction(m) and name != "__init__"
    }
    owners = {
        getattr(getattr(instance, name, None), "__self__", None)
        for name in _ENTRIES & methods.keys()
    }
    owner = owners.pop()
    return not owners and all(
        getattr(getattr(owner, name, None), "__func__", None) is method
        for name, method in methods.items()
    )


_ENTRIES = {"scale", "step", "update", "__enter__", "__exit__"}
