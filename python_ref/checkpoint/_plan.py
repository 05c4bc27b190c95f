"""A load has two phases: the plan, which only reads and finds problems, and then the changes."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
from torch import Tensor

from python_ref._files.kinds import CHECKPOINT_FORMAT
from python_ref.checkpoint import _layout
from python_ref.checkpoint._file import EXTRAS, CheckpointError, Stored, read_extras
from python_ref.checkpoint._run import Description

_MOST_NAMED = 12
Keys = dict[str, str]  # from the name under a prefix to the name in the file


class LoadPlan:
    def __init__(self, stored: Stored, rank: int = 0) -> None:
        self.file, self.stored, self._rank = stored.file, stored, rank
        self.is_checkpoint = stored.metadata.get("format") == CHECKPOINT_FORMAT
        self.changes: list[Callable[[], object]] = []
        self.advice = "Use the model and settings that saved it."
        self._problems: dict[str, list[str]] = defaultdict(list)
        self.run = self._read_run() if self.is_checkpoint else Description()
        has_extras = EXTRAS in stored.keys
        self.extras = read_extras(stored[EXTRAS]) if has_extras else {}

    def note(self, kind: str, problem: str) -> None:
        self._problems[kind].append(problem)

    def carry_out(self) -> None:
        if self._problems:
            lines = [f"{self.file} does not fit this run, and nothing was loaded. {self.advice}"]
            for kind, found in sorted(self._problems.items()):
                more = f" and {len(found) - _MOST_NAMED} more" if found[_MOST_NAMED:] else ""
                lines.append(f"  {kind}: {'; '.join(found[:_MOST_NAMED])}{more}")
            raise CheckpointError("\n".join(lines))
        for change in self.changes:
            change()

    def under(self, prefix: str) -> Keys:
        return stripped({key: key for key in self.stored.keys if key != EXTRAS}, prefix)

    def of_this_rank(self, key: str) -> Tensor:
        """Reads this rank's tensor, if the file has one for it."""
        ranked = f"rank.{self._rank}.{key}"
        return self.stored[ranked if ranked in self.stored.keys else key]

    def take(
        self, keys: Keys, prefix: str, name: str, shape: Sequence[int] | None = None
    ) -> Tensor | None:
        """Takes it out of the keys, so that those that are left can be called unexpected."""
        if name not in keys:
            self.note("missing", prefix + name)
            return None
        stored = self.stored[keys.pop(name)]
        return stored if shape is None or self.has_shape(prefix + name, stored, shape) else None

    def has_shape(self, name: str, stored: Tensor, shape: Sequence[int]) -> bool:
        if stored.shape != tuple(shape):
            self.note("misshapen", f"{name} is {[*stored.shape]}, not {[*shape]}")
        return stored.shape == tuple(shape)

    def number(self, keys: Keys, prefix: str, name: str) -> float:
        stored = self.take(keys, prefix, name, ())
        return 0 if stored is None else float(stored)

    def count(self, key: str) -> int:
        """A count that is not there, as in a converted file, is 0."""
        keys = self.under("")
        count = self.number(keys, "", key) if key in keys else 0
        if not 0 <= count < math.inf:
            self.note("out of range", key)
            return 0
        return int(count)

    def _read_run(self) -> Description:
        version = self.stored.metadata.get("version")
        if version == "1":
            others = {key.partition(".")[0] for key in self.under("rank.")}
            return Description(ranks=len(others) + 1 if others else None)
        if version != _layout.VERSION:
            raise CheckpointError(f"{self.file} has version {version}. Upgrade amp-parity.")
        try:
            return msgspec.json.decode(self.stored.metadata.get("run", ""), type=Description)
        except msgspec.DecodeError as error:
            raise CheckpointError(
                f"{self.file} describes its run wrongly ({error}). Use an earlier checkpoint."
            ) from None


def stripped(named: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): item for key, item in named.items() if key.startswith(prefix)}
