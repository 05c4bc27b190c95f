"""Steps all sides together, and compares each with torch after every step."""

import dataclasses
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray
from safetensors import deserialize

from parity_tests.errors import CouldNotRun
from parity_tests.export.command import PATIENCE
from parity_tests.processes.cache import cache_folder
from parity_tests.processes.job import Job
from parity_tests.traces.divergence import Divergence, Run
from parity_tests.traces.trace import read_header, read_step
from parity_tests.train.own_model import OwnModel
from parity_tests.train.record import Record
from parity_tests.train.sides import ORACLE, Plan, Side, ask_to_start, require_wheel


class Seen(msgspec.Struct, frozen=True):
    trace: str  # its new lines
    overflowed_here: bool
    pointers: int | None = None


class Comparison:
    def __init__(self, sides: list[Side], plan: Plan, own: OwnModel | None = None) -> None:
        self._sides, self._own = sides, own
        for side in sides:
            for kind, job in zip(side.kinds, side.ranks, strict=True):
                ask_to_start(job, kind, plan)
        started = self._receive_all()
        said = {name: ranks[0] for name, ranks in started.items()}
        if plan.on_wheel:
            require_wheel(said["java"], said[ORACLE])
        oracle = said[ORACLE]
        if plan.settings.resume:  # the file's scaler counts, whatever the flags have said
            plan = dataclasses.replace(
                plan, settings=dataclasses.replace(plan.settings, **oracle["scaler"])
            )
        self.record = Record(
            plan, oracle["torch"].partition("+")[0], oracle["phases"], oracle["step"], list(said)
        )
        self.record.warning = said["java"]["warning"]
        if len({description["step"] for description in said.values()}) > 1:
            raise CouldNotRun("The checkpoint changed while it was being read. Run again.")
        self._runs = {
            name: [_run(name, *rank["trace"].encode().splitlines()) for rank in ranks]
            for name, ranks in started.items()
        }
        self.record.health.note_weights(self._runs[ORACLE][0].now)
        self._compare()
        if own and self.record.sides["reference"].divergence:
            raise CouldNotRun(
                f"{plan.settings.workload} gives other weights each time that it is called. "
                "Draw them from torch's default generator, which --seed sets."
            )
        if own:
            own.skip(oracle["position"])
            own.mirror(sides)

    def run(self, on_step: Callable[[], None] = lambda: None) -> Record:
        """A side that stops, as when its scaler gives up, does not hide an earlier divergence."""
        record, step = self.record, self.record.first_step
        try:
            while step < record.plan.settings.last_step:
                step += 1
                self._step()
                on_step()
            self._measure_the_end()
        except CouldNotRun as trouble:
            stop = f"The run stopped in step {step}. {trouble}"
            if not record.divergence:
                raise CouldNotRun(stop) from None
            record.stopped_in, record.warning = step, f"{record.warning} {stop}".lstrip()
        return record

    def _measure_the_end(self) -> None:
        for side in self._sides:
            measured = self.record.sides[side.name]
            measured.peak_memory = side.ranks[0].call("peak_memory")
            if "java" in side.kinds and not self.record.plan.on_wheel:
                right, drifted = (self._fetch(s.ranks[0], None) for s in (self._sides[0], side))
                measured.drift = max(_gap(right[name], drifted[name]) for name in right)

    def _step(self) -> None:
        record = self.record
        if self._own:
            self._own.feed(self._sides)
        for name, seconds in self._call_all("advance", 1).items():
            record.sides[name].seconds += seconds[0]
        seen = msgspec.convert(self._call_all("observe"), dict[str, list[Seen]])
        for name, runs in self._runs.items():
            for run, rank in zip(runs, seen[name], strict=True):
                run.take(read_step(rank.trace.encode()))
        self._compare()
        first = self._runs[ORACLE][0]
        scale, was = first.now.scale, (first.before or first.now).scale
        pointers = {name: ranks[0].pointers for name, ranks in seen.items()}
        record.note([runs[0] for runs in self._runs.values()], pointers)
        record.skipped_steps += [first.now.step] * any(first.now.skipped)
        record.backoffs += scale < was
        record.growths += scale > was
        record.lone_overflows += len({rank.overflowed_here for rank in seen[ORACLE]}) > 1
        if self._own:
            self._own.mirror(self._sides)

    def save_weights(self, folder: Path) -> None:
        for side in self._sides:
            side.ranks[0].call("export", str(folder / f"{side.name}.safetensors"), None)

    def save_checkpoint(self, file: Path, side_name: str) -> None:
        side = next(side for side in self._sides if side.name == side_name)
        for job in side.ranks:
            job.ask("checkpoint", str(file))
        for job in side.ranks:
            job.receive()

    def _call_all(self, method: str, *arguments: object) -> dict[str, list[Any]]:
        for side in self._sides:
            for job in side.ranks:
                job.ask(method, *arguments)
        return self._receive_all()

    def _receive_all(self) -> dict[str, list[Any]]:
        return {side.name: [job.receive(PATIENCE) for job in side.ranks] for side in self._sides}

    def _compare(self) -> None:
        for side in self._sides[1:]:
            for rank, runs in enumerate(
                zip(self._runs[ORACLE], self._runs[side.name], strict=True)
            ):
                if found := self.record.compare(*runs):
                    self.record.sides[side.name].divergence = self._measured(found, side, rank)

    def _measured(self, found: Divergence, side: Side, rank: int) -> Divergence:
        """A trace can only estimate a difference, but here the tensors are still at hand."""
        is_held = found.part in ("start", "parameters", "gradients", "buffers")
        if is_held and not found.size.startswith(("only ", "it is ")):
            sides = self._sides[0], side
            right, wrong = (self._fetch(s.ranks[rank], found.what)["tensor"] for s in sides)
            found = replace(found, size=_size_of_difference(right, wrong))
        return replace(found, what=f"{found.what} of rank {rank}") if rank else found

    def _fetch(self, job: Job, name: str | None) -> dict[str, NDArray[Any]]:
        with tempfile.TemporaryDirectory(dir=cache_folder()) as folder:
            job.call("export", file := f"{folder}/tensors.safetensors", name)
            return {name: _array(stored) for name, stored in deserialize(Path(file).read_bytes())}


def _array(stored: dict[str, Any]) -> NDArray[Any]:
    if stored["dtype"] == "BF16":  # numpy has none: it is the upper half of a float32
        return np.frombuffer(np.frombuffer(stored["data"], "u2").astype("u4") << 16, "f4")
    kind, bits = stored["dtype"][0].lower(), stored["dtype"][1:]
    return np.frombuffer(stored["data"], f"{kind}{int(bits) // 8}" if bits.isdigit() else "u1")


def _run(name: str, header: bytes, start: bytes) -> Run:
    return Run(name, read_header(header), read_step(start))


def _gap(right: NDArray[Any], wrong: NDArray[Any]) -> float:
    with np.errstate(invalid="ignore"):
        gaps = np.abs(right.astype(np.float64) - wrong)
    alike = (right == wrong) | (np.isnan(right) & np.isnan(wrong))
    return float(np.where(alike, 0, np.nan_to_num(gaps, nan=np.inf, posinf=np.inf)).max(initial=0))


def _size_of_difference(right: NDArray[Any], wrong: NDArray[Any]) -> str:
    bits = f"u{right.itemsize}"
    differing = np.count_nonzero(right.view(bits) != wrong.view(bits))
    return f"{differing:,} of {right.size:,} values, by up to {_gap(right, wrong):.3g}"
