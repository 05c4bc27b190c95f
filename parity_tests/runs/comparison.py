"""Steps all sides together, and compares each with torch after every step."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file

from parity_tests.errors import CouldNotRun
from parity_tests.runs.record import Divergence, Point, Record
from parity_tests.runs.sides import ORACLE, Plan, Side, ask_to_start, require_wheel
from parity_tests.subjects.cache import cache_folder
from parity_tests.subjects.job import Job


class Seen(msgspec.Struct, frozen=True):
    losses: list[float]
    skipped: list[bool]
    scale: float
    digests: dict[str, str]
    overflowed_here: bool
    pointers: int | None = None


class Comparison:
    def __init__(self, sides: list[Side], plan: Plan) -> None:
        self._sides = sides
        for side in sides:
            for kind, job in zip(side.kinds, side.ranks, strict=True):
                ask_to_start(job, kind, plan)
        said = {name: ranks[0] for name, ranks in self._receive_all().items()}
        if plan.on_wheel:
            require_wheel(said["java"], said[ORACLE])
        oracle = said[ORACLE]
        self.record = Record(
            plan, oracle["torch"].partition("+")[0], oracle["phases"], oracle["step"], list(said)
        )
        self.record.warning = said["java"]["warning"]
        if len({description["step"] for description in said.values()}) > 1:
            raise CouldNotRun("The checkpoint changed while it was being read. Run again.")

    def run(self, on_step: Callable[[], None] = lambda: None) -> Record:
        record, scale = self.record, None
        for step in range(record.first_step + 1, record.plan.settings.last_step + 1):
            for name, seconds in self._call_all("advance", 1).items():
                record.sides[name].seconds += seconds[0]
            seen = {
                name: msgspec.convert(ranks, list[Seen], strict=False)
                for name, ranks in self._call_all("observe").items()
            }
            self._compare(step, seen)
            first = seen[ORACLE][0]
            record.note(
                {name: Point(step, s.losses, s.scale, s.pointers) for name, (s, *_) in seen.items()}
            )
            record.skipped_steps += [step] * any(first.skipped)
            record.note_progress(first.losses, first.skipped)
            record.backoffs += scale is not None and first.scale < scale
            record.growths += scale is not None and first.scale > scale
            record.lone_overflows += len({rank.overflowed_here for rank in seen[ORACLE]}) > 1
            record.tensors, scale = len(first.digests), first.scale
            on_step()
        for side in self._sides:
            record.sides[side.name].peak_memory = side.ranks[0].call("peak_memory")
            if not record.is_judged(side.name):
                right, drifted = (self._fetch(s.ranks[0], None) for s in (self._sides[0], side))
                record.sides[side.name].drift = max(_gap(right[n], drifted[n]) for n in right)
        return record

    def save_weights(self, folder: Path) -> None:
        for side in self._sides:
            side.ranks[0].call("export", str(folder / f"{side.name}.safetensors"), None)

    def save_checkpoint(self, file: Path, side_name: str) -> None:
        side = next(side for side in self._sides if side.name == side_name)
        side.ranks[0].call("checkpoint", str(file))

    def _call_all(self, method: str, *arguments: object) -> dict[str, list[Any]]:
        for side in self._sides:
            for job in side.ranks:
                job.ask(method, *arguments)
        return self._receive_all()

    def _receive_all(self) -> dict[str, list[Any]]:
        return {side.name: [job.receive() for job in side.ranks] for side in self._sides}

    def _compare(self, step: int, seen: dict[str, list[Seen]]) -> None:
        for side in self._sides[1:]:
            found = self.record.sides[side.name]
            for rank, (want, got) in enumerate(zip(seen[ORACLE], seen[side.name], strict=True)):
                if found.divergence is None and (
                    difference := self._difference(side, rank, want, got)
                ):
                    what, size = difference
                    found.divergence = Divergence(
                        step, f"{what} of rank {rank}" if rank else what, size
                    )

    def _difference(self, side: Side, rank: int, want: Seen, got: Seen) -> tuple[str, str] | None:
        # Gradients first, since a wrong one is the cause of a wrong weight.
        for name in sorted(want.digests | got.digests, key=lambda name: not name.endswith(".grad")):
            if name not in want.digests or name not in got.digests:
                return name, f"only {ORACLE if name in want.digests else side.name} has it"
            if want.digests[name] != got.digests[name]:
                right, wrong = (
                    self._fetch(s.ranks[rank], name)["tensor"] for s in (self._sides[0], side)
                )
                return name, _size_of_difference(right, wrong)
        for what, field in (("loss", "losses"), ("skip", "skipped"), ("scale", "scale")):
            if repr(getattr(want, field)) != repr(getattr(got, field)):
                return what, f"{getattr(got, field)}, not {getattr(want, field)}"
        return None

    def _fetch(self, job: Job, name: str | None) -> dict[str, NDArray[Any]]:
        with tempfile.TemporaryDirectory(dir=cache_folder()) as folder:
            job.call("export", file := f"{folder}/tensors.safetensors", name)
            return load_file(file)


def _gap(right: NDArray[Any], wrong: NDArray[Any]) -> float:
    with np.errstate(invalid="ignore"):
        gaps = np.abs(right.astype(np.float64) - wrong)
    alike = (right == wrong) | (np.isnan(right) & np.isnan(wrong))
    return float(np.where(alike, 0, np.nan_to_num(gaps, nan=np.inf, posinf=np.inf)).max(initial=0))


def _size_of_difference(right: NDArray[Any], wrong: NDArray[Any]) -> str:
    if (right.shape, right.dtype) != (wrong.shape, wrong.dtype):
        return f"it is {wrong.dtype} {wrong.shape}, not {right.dtype} {right.shape}"
    bits = f"u{right.itemsize}"
    differing = np.count_nonzero(right.view(bits) != wrong.view(bits))
    return f"{differing:,} of {right.size:,} values, by up to {_gap(right, wrong):.3g}"
