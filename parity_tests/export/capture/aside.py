"""Our own work inside a call must not be taken for the model's."""

import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from python_ref._operators import unwatched

Given = ParamSpec("Given")
Result = TypeVar("Result")


def aside(function: Callable[Given, Result]) -> Callable[Given, Result]:
    """Neither the function's operators nor its Python calls are watched."""

    def unseen(*args: Given.args, **kwargs: Given.kwargs) -> Result:
        profile = sys.getprofile()
        sys.setprofile(None)
        try:
            with unwatched():
                return function(*args, **kwargs)
        finally:
            sys.setprofile(profile)

    return unseen
