"""This starts a JVM inside one of our child processes."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jpype


@contextmanager
def java_class(name: str, options: Sequence[str]) -> Iterator[Any]:
    """Gives the class, in a new JVM. The first option is the JVM's library."""
    jpype.startJVM(*options, convertStrings=True, interrupt=False)
    try:
        yield jpype.JClass(name)
    except jpype.JException as error:
        cause = error
        while cause.getCause():
            cause = cause.getCause()
        sys.exit(f"{error.stacktrace()}{cause.getMessage() or ''}")
