"""This tells the flags of `loop` from those of the user's script, which may have the same names."""

from collections.abc import Sequence
from pathlib import Path

FLAGS_WITH_A_VALUE = {"--steps", "--ranks", "--allow", "--timeout", "--junit", "--json", "--html"}


def with_the_script_set_apart(arguments: Sequence[str]) -> list[str]:
    """Returns the command line with `--` before the script, so that all after it is left alone."""
    if arguments and arguments[0] == "loop":
        for index, word in enumerate(arguments[1:], 1):
            is_a_value = arguments[index - 1] in FLAGS_WITH_A_VALUE
            if word == "--":
                break
            if word.startswith("-m") or not (
                is_a_value or word.startswith("-") or is_a_function(word)
            ):
                return [*arguments[:index], "--", *arguments[index:]]
    return list(arguments)


def is_a_function(word: str) -> bool:
    return ":" in word and not Path(word).is_file()
