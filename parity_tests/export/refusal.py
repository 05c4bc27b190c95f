"""This is how export says that a model does what no graph can."""

from parity_tests.errors import CouldNotRun


class Refusal(CouldNotRun):
    """It has the cause and the fix. It may concern only one way of calling the model."""


class Failure(Refusal):
    """The model itself raised an error."""


class Unexplained(CouldNotRun):
    """The model depends on something that export cannot see, so none of its graphs is safe."""


class KeptInPython(Unexplained):
    """A call leaves something for the next. If it does in evaluation alone, training is safe."""
