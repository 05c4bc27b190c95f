"""This tells the flags of `loop` from those of the user's script, which may have the same names."""

from collections.abc import Sequence
from pathlib import Path


def with_the_script_set_apart(arguments: Sequence[str]) -> list[str]:
    """Returns the command line with `--` before the script, so that all after it is left alone."""
    if arguments and arguments[0] == "loop":
        for index, word in enumerate(arguments[1:], 1):
            before = arguments[index - 1]
            is_a_value = before.startswith("--") and "=" not in before and before != "--help"
            if word == "--":
                break
            if word == "-m" or not (is_a_value or word.startswith("-") or is_a_function(word)):
                return [*arguments[:index], "--", *arguments[index:]]
    return list(arguments)


def is_a_function(word: str) -> bool:
    return ":" in word and not Path(word).is_file()
