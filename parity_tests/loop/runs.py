"""This makes one run of the loop in the sandbox, and follows it until it is over."""

import signal
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from parity_tests.loop.inside.launch import launch
from parity_tests.loop.journal import Reader
from parity_tests.loop.recording import Conditions, Failure, Progress, Recording
from parity_tests.loop.sandbox import Confined, Sandbox
from parity_tests.loop.subject import Loop
from parity_tests.processes.child import describe_tail

_LOOK, _TELL = 0.01, 5.0  # seconds between two looks at the journals, and two lines of progress
_DEADLOCK = 3.0  # seconds for which all ranks must have waited for one another
_LAST_WORDS = 1.0  # seconds that the other ranks get after one has failed
_TAIL = 3000


def record(
    sandbox: Sandbox, loop: Loop, progress: Progress, numbers: Iterator[int], conditions: Conditions
) -> list[Recording]:
    """Returns a recording for each process that trained, in the order of their ranks."""
    progress(f"Run {next(numbers)}: {conditions}")
    with TemporaryDirectory(dir=sandbox.folder) as folder:
        mailbox = Path(folder)
        with sandbox.start(partial(launch, loop, conditions, mailbox), mailbox) as confined:
            run = _Following(confined, mailbox, conditions)
            failure = run.until_it_is_over(loop.timeout, progress)
            refusals = confined.refusals()
        recordings = run.trainers or run.recordings[:1] or [Recording(conditions)]
        for recording in recordings:
            recording.output = "" if recording.steps else describe_tail(_tail(mailbox))
            if error := recording.error or failure:
                if recording.has_ended and not recording.error:  # another process has failed
                    error = error._replace(line=None)
                details = error.details + _refused(refusals) + describe_tail(_tail(mailbox))
                recording.error = error._replace(details=details.strip())
    return sorted(recordings, key=lambda recording: recording.rank)


class _Following:
    def __init__(self, confined: Confined, mailbox: Path, conditions: Conditions) -> None:
        self._confined, self._mailbox, self._conditions = confined, mailbox, conditions
        self._readers: dict[Path, Reader] = {}

    @property
    def recordings(self) -> list[Recording]:
        return [reader.recording for reader in self._readers.values()]

    @property
    def trainers(self) -> list[Recording]:
        return [each for each in self.recordings if each.has_losses or each.ranks > 1]

    def until_it_is_over(self, timeout: float, progress: Progress) -> Failure | None:
        """Returns what went wrong, if anything did."""
        stepped = told = moved = started = time.monotonic()
        steps = 0
        while True:
            status = self._confined.wait(_LOOK)
            is_alive = status is None or self._catch_up_with_the_living()
            self._catch_up()
            now = time.monotonic()
            if steps < (read := sum(reader.steps_read for reader in self._readers.values())):
                started = started if steps else now
                steps, stepped = read, now
            if not self._all_ranks_wait():
                moved = now
            if status or not is_alive:
                return self._ending(status)
            if self._all_are_stopped():
                return None
            if steps and now - started > (self._conditions.seconds or float("inf")):
                self._cut_short()
                return None
            if now - moved > _DEADLOCK or now - stepped > timeout:
                return self._hang(timeout, is_deadlock=now - moved > _DEADLOCK)
            if now - told > _TELL:
                told = now
                progress(f"    {self._stage()}")
            if status is not None:
                time.sleep(_LOOK)

    def _catch_up(self) -> None:
        for file in sorted(self._mailbox.glob("*.journal")):
            self._readers.setdefault(file, Reader(file, self._conditions)).catch_up()

    def _catch_up_with_the_living(self) -> bool:
        """Returns whether any is left. A rank may outlive the process that started it."""
        self._catch_up()
        unended = (reader for reader in self._readers.values() if not reader.recording.has_ended)
        return any(_is_running(reader.pid) for reader in unended)

    def _all_are_stopped(self) -> bool:
        trainers = self.trainers
        return (
            any(each.was_stopped for each in trainers)
            and all(each.was_stopped or each.has_ended for each in trainers)
            and len(trainers) >= trainers[0].ranks
        )

    def _all_ranks_wait(self) -> bool:
        running = [each for each in self.trainers if not each.has_ended and not each.was_stopped]
        return bool(running) and all(each.place.waits_for_ranks for each in running)

    def _cut_short(self) -> None:
        fewest = min(len(each.steps) for each in self.trainers if not each.has_ended or each.steps)
        for recording in self.trainers:
            recording.was_stopped = True
            del recording.steps[fewest:]

    def _stage(self) -> str:
        steps = max((len(each.steps) for each in self.trainers), default=0)
        return f"after step {steps}" if steps else "before the end of step 1"

    def _hang(self, timeout: float, *, is_deadlock: bool) -> Failure | None:
        if any(each.was_stopped for each in self.trainers):  # the others wait for that one
            self._cut_short()
            return None
        if is_deadlock:
            return Failure(f"hung {self._stage()}", is_hang=True, is_between_ranks=True)
        waiting = (each for each in self.trainers or self.recordings if not each.has_ended)
        line = next((each.place.line for each in waiting), None)
        what = f"hung for {timeout:g} s {self._stage()}{f', at {line}' if line else ''}"
        return Failure(what, "If it is only slow, raise --timeout.", line, is_hang=True)

    def _ending(self, status: int | None) -> Failure | None:
        if status and len(self.trainers) > 1:
            time.sleep(_LAST_WORDS)
            self._catch_up()
        errors = [each.error for each in self.recordings if each.error]
        if status and errors:  # a rank that fails makes the others' calls to it fail too
            return min(errors, key=lambda error: error.is_between_ranks)
        if not status and all(each.has_ended for each in self.recordings):
            return None
        ranks = [each for each in self.trainers if each.ranks > 1]
        if status is not None and status < 0:
            what = f"was killed by signal {-status} ({signal.strsignal(-status)})"
        else:
            what = f"exited with status {status}" if status else "lost one of its processes"
        # gloo aborts a rank whose call does not match the others'.
        return Failure(f"{what} {self._stage()}", is_between_ranks=bool(ranks))


def _is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _refused(refusals: list[str]) -> str:
    listed = "; ".join(dict.fromkeys(refusals[-20:]))
    return f"\nSo that nothing of yours changes, it was refused {listed}." if refusals else ""


def _tail(mailbox: Path) -> str:
    with (mailbox / "output").open("rb") as output:
        output.seek(max(0, output.seek(0, 2) - _TAIL))
        return output.read().decode(errors="replace").replace("\r", "\n").strip()
