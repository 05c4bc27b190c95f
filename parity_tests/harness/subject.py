"""One implementation under test, behind the protocol."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from textwrap import indent

import msgspec

from parity_tests.harness.child import Child, Trouble
from parity_tests.harness.errors import CouldNotRun
from parity_tests.protocol import DEVICE_VARIABLE, VERSION, ops, wire
from parity_tests.protocol.answers import Greeting, Observation
from parity_tests.protocol.features import Feature

HELLO_SECONDS = 60.0
ANSWER_SECONDS = 20.0
# A crash costs a restart and the rest a wait, so a subject is given up on after so many.
_RESTARTS = 12
_COST_OF_A_HANG = 5

_greeting: wire.Decoder[Greeting] = wire.Decoder(Greeting)
_observation: wire.Decoder[Observation] = wire.Decoder(Observation)


@dataclass(frozen=True)
class Launch:
    command: Sequence[str]
    name: str | None = None  # None: as it introduces itself
    flags: Sequence[str] = ()  # how to name it on the command line
    is_ours: bool = False
    device: str = "cpu"  # where it keeps its tensors
    answer_seconds: float = ANSWER_SECONDS
    hello_seconds: float = HELLO_SECONDS


@dataclass
class Run:
    """One program's observations. With trouble, they stop short of the op that met it."""

    observations: list[Observation] = field(default_factory=list)
    trouble: str | None = None
    tail: str = ""
    was_asked: bool = True


class Subject:
    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.name = launch.name or " ".join(launch.flags[1:2]) or launch.command[0]
        self.offers: frozenset[Feature] = frozenset()
        self.versions: dict[str, str] = {}
        self._child: Child | None = None
        self._greeted = False
        self._sent = 0
        self._restarts_left = _RESTARTS

    def start(self) -> Child:
        """Does not wait for the process, so that several can load at once."""
        environment = {DEVICE_VARIABLE: self.launch.device}
        if self.launch.device == "cpu":
            # Or a CUDA region would run in torch's wheel, and be disabled in a port's CPU build.
            environment["CUDA_VISIBLE_DEVICES"] = ""
        self._child = self._child or Child(self.launch.command, environment)
        return self._child

    def greet(self) -> None:
        child = self.start()
        child.send(wire.line(0, ops.Hello(VERSION)))
        try:
            greeting = _read(next(child.answers(self.launch.hello_seconds)), 0, _greeting)
        except Trouble as trouble:
            raise CouldNotRun(
                f"{self.name} {trouble}, when asked hello.{describe_tail(child.tail)}"
            ) from None
        self.name = self.launch.name or greeting.name[:80] or self.name
        self.offers = self._offers_in(greeting)
        self.versions = greeting.versions
        self._greeted = True

    def run(self, programs: Sequence[ops.Program]) -> list[Run]:
        """Runs them in one batch, up to and including the first that meets trouble."""
        if self._restarts_left < 0:
            given_up = "broke down too often, and was given up on"
            return [Run(trouble=given_up, was_asked=False) for _ in programs]
        if not self._greeted:
            try:
                self.greet()
            except CouldNotRun as error:
                self._restarts_left = -1
                return [Run(trouble="could not be restarted", tail=str(error))]
        assert self._child
        number = self._sent
        for program in programs:
            for request in (ops.Reset(), *program):
                self._sent += 1
                self._child.send(wire.line(self._sent, request))
        answers = self._child.answers(self.launch.answer_seconds, self._sent - number)
        runs: list[Run] = []
        try:
            for program in programs:
                runs.append(run := Run())
                _read(next(answers), number := number + 1, _observation)
                for _ in program:
                    number += 1
                    run.observations.append(_read(next(answers), number, _observation))
        except Trouble as trouble:
            runs[-1].trouble, runs[-1].tail = str(trouble), self._child.tail
            self._restarts_left -= 1 if trouble.crashed else _COST_OF_A_HANG
            self._drop_child()
        return runs

    def kill(self) -> None:
        self._restarts_left = -1
        if child := self._child:
            child.kill()

    def close(self) -> None:
        self._restarts_left = -1
        self._drop_child()

    def _drop_child(self) -> None:
        if self._child:
            self._child.close()
        self._child, self._greeted = None, False

    def _offers_in(self, greeting: Greeting) -> frozenset[Feature]:
        if greeting.protocol != VERSION:
            raise CouldNotRun(
                f"{self.name} speaks protocol {greeting.protocol}, and this amp-parity speaks "
                f"{VERSION}. Answer hello with {VERSION}, or upgrade amp-parity."
            )
        if greeting.versions.get("device", "cpu") != self.launch.device:
            raise CouldNotRun(
                f"{self.name} does not say that its tensors are on {self.launch.device}. "
                f"It must read {DEVICE_VARIABLE}, and name the device among its versions."
            )
        if unknown := set(greeting.offers) - set(Feature):
            raise CouldNotRun(
                f"{self.name} offers the unknown {', '.join(sorted(unknown))[:200]}. "
                f"The features are: {', '.join(Feature)}."
            )
        offers = frozenset(map(Feature, greeting.offers))
        if self.launch.is_ours and (lacking := set(Feature) - offers):
            raise CouldNotRun(
                f"{self.name} must offer all, but lacks {', '.join(sorted(lacking))}."
            )
        if not offers & {Feature.SCALER, Feature.AUTOCAST}:
            raise CouldNotRun(
                f"{self.name} has neither a GradScaler nor autocast: nothing can be compared."
            )
        # What operators do in a region is written down for the CPU only.
        return offers if self.launch.device == "cpu" else offers - {Feature.PROBES, Feature.MODEL}


def describe_tail(tail: str) -> str:
    return f"\nIts output ends:\n{indent(tail, '    | ')}" if tail else ""


def _read(line: bytes, number: int, decode: wire.Decoder[wire.T]) -> wire.T:
    try:
        if (answered := wire.number_of(line)) != number:
            raise Trouble(f"answered with id {answered} where {number} was due")
        return decode(line)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        shown = line.decode(errors="replace").strip()[:200]
        raise Trouble(f"answered nonsense ({error}): {shown}") from None
