"""Steps all sides together, and compares each with torch after every step."""

import json
import logging
import tempfile
from collections.abc import Collection
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from safetensors import deserialize

from parity_tests.errors import CouldNotRun
from parity_tests.processes.cache import cache_folder
from parity_tests.traces.divergence import RunState
from parity_tests.traces.trace import read_header, read_line
from parity_tests.train.report import TrainingReport
from parity_tests.train.sides import Sides, require_wheel
from parity_tests.train.user_model import UserModel
from python_ref.workloads.settings import Settings

log = logging.getLogger("amp-parity")


class Training:
    """Starts a run on all sides. With a user's model, the settings are those that it completed."""

    def __init__(
        self,
        sides: Sides,
        settings: Settings,
        model: UserModel | None = None,
        detailed: Collection[int] = (),
    ) -> None:
        self._sides, self._model = sides, model
        settings = model.settings if model else settings
        started = sides.call("start", asdict(settings), model and str(model.folder))
        for step in detailed:
            sides.call("detail", step)
        torch, java = started["torch"][0], started["java"][0]
        if sides.on_wheel:
            require_wheel(java, torch)
        if settings.resume and torch["scaler"]:
            settings = _with_saved_scaler(settings, torch["scaler"])
        self.report = TrainingReport(settings, sides, torch["version"], torch["phases"])
        if (warning := java["warning"]) and not detailed:  # or else it has been given
            self.report.warning = warning
            log.warning(f"Warning: {warning}")
        self._runs = {
            side: [_started(side, *rank["trace"].encode().splitlines()) for rank in ranks]
            for side, ranks in started.items()
        }
        if len({runs[0].now.step for runs in self._runs.values()}) > 1:
            raise CouldNotRun("The checkpoint changed while it was being read. Run again.")
        self._compare()
        if model:
            if self.report.sides["reference"].divergence:
                raise CouldNotRun(
                    f"{settings.workload} gives other weights each time that it is called. "
                    "Draw them from torch's default generator, which --seed sets."
                )
            model.source.call("skip", torch["position"])
            self._mirror_the_scheduler()

    def run(self) -> TrainingReport:
        """Trains to the end. A side that stops does not hide an earlier divergence."""
        report, step = self.report, self._runs["torch"][0].now.step
        steps = range(step + 1, report.settings.last_step + 1)
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        try:
            with Progress(*columns, console=Console(stderr=True)) as progress:
                for step in progress.track(steps, description="Training"):
                    self._take_step(step)
            self._measure_the_end()
        except CouldNotRun as trouble:
            stop = f"The run stopped in step {step}. {trouble}"
            if not report.divergence:
                raise CouldNotRun(stop) from None
            report.stopped_in, report.warning = step, f"{report.warning} {stop}".lstrip()
        return report

    def save_weights(self, folder: Path) -> None:
        for side, jobs in self._sides.jobs.items():
            jobs[0].call("export", str(folder / f"{side}.safetensors"), None)

    def save_checkpoint(self, file: Path, side: str) -> None:
        self._sides.call("save", str(file), only=side)

    def _take_step(self, step: int) -> None:
        report, torch = self.report, self._runs["torch"][0]
        if self._model:
            self._model.feed(self._sides)
        scale, answers = torch.now.scale, self._sides.call("watch")
        for side, runs in self._runs.items():
            report.sides[side].seconds += answers[side][0]["seconds"]
            for run, answer in zip(runs, answers[side], strict=True):
                run.take(read_line(answer["trace"].encode()), answer.get("pointers"))
        self._compare()
        if any(torch.now.skipped):
            report.skipped_steps.append(step)
        report.backoffs += torch.now.scale < scale
        report.growths += torch.now.scale > scale
        report.partial_overflows += len({rank["overflowed"] for rank in answers["torch"]}) > 1
        if self._model:
            self._mirror_the_scheduler()

    def _mirror_the_scheduler(self) -> None:
        """Gives Java the rates and options that the user's scheduler has set in torch."""
        groups = json.dumps(self._sides.jobs["torch"][0].call("groups"))
        for job in self._sides.in_java:
            job.call("mirror", groups)

    def _compare(self) -> None:
        for side in list(self._runs)[1:]:
            for rank, run in enumerate(self._runs[side]):
                measure = partial(self._measure, side, rank)
                found = self.report.compare(self._runs["torch"][rank], run, measure)
                if found and rank:
                    found.what += f" of rank {rank}"
        self.report.count_step([runs[0] for runs in self._runs.values()])

    def _measure(self, side: str, rank: int, tensor: str) -> str:
        """A trace can only estimate a difference, but here the tensors are still at hand."""
        try:
            right, wrong = (self._fetch(name, rank, tensor)["tensor"] for name in ("torch", side))
        except CouldNotRun:  # which must not hide the difference
            return "its values differ"
        bits = f"u{right.itemsize}"
        differing = np.count_nonzero(right.view(bits) != wrong.view(bits))
        return f"{differing:,} of {right.size:,} values, by up to {_gap(right, wrong):.3g}"

    def _measure_the_end(self) -> None:
        for name, side in self.report.sides.items():
            job = self._sides.jobs[name][0]
            side.peak_memory = job.call("peak_memory")
            if job in self._sides.in_java and not self._sides.on_wheel:
                right, drifted = self._fetch("torch"), self._fetch(name)
                side.drift = max(_gap(right[tensor], drifted[tensor]) for tensor in right)

    def _fetch(self, side: str, rank: int = 0, one: str | None = None) -> dict[str, NDArray[Any]]:
        with tempfile.TemporaryDirectory(dir=cache_folder()) as folder:
            self._sides.jobs[side][rank].call("export", file := f"{folder}/tensors", one)
            return {name: _array(stored) for name, stored in deserialize(Path(file).read_bytes())}


def _with_saved_scaler(given: Settings, state: dict[str, Any]) -> Settings:
    schedule = {key: state[key] for key in ("growth_factor", "backoff_factor", "growth_interval")}
    if (saved := replace(given, init_scale=state["scale"], **schedule)) != given:
        log.info(
            f"The scaler is the checkpoint's: a scale of {saved.init_scale:g}, factors of "
            f"{saved.growth_factor:g} and {saved.backoff_factor:g}, and an interval of "
            f"{saved.growth_interval}."
        )
    return saved


def _started(name: str, header: bytes, start: bytes) -> RunState:
    return RunState(name, read_header(header), read_line(start))


def _array(stored: dict[str, Any]) -> NDArray[Any]:
    if stored["dtype"] == "BF16":  # numpy has none: it is the upper half of a float32
        return np.frombuffer(np.frombuffer(stored["data"], "u2").astype("u4") << 16, "f4")
    kind, bits = stored["dtype"][0].lower(), stored["dtype"][1:]
    return np.frombuffer(stored["data"], f"{kind}{int(bits) // 8}" if bits.isdigit() else "u1")


def _gap(right: NDArray[Any], wrong: NDArray[Any]) -> float:
    with np.errstate(invalid="ignore"):
        gaps = np.abs(right.astype(np.float64) - wrong)
    alike = (right == wrong) | (np.isnan(right) & np.isnan(wrong))
    return float(np.where(alike, 0, np.nan_to_num(gaps, nan=np.inf, posinf=np.inf)).max(initial=0))
