"""Puts what went wrong into words: the program, the values side by side, and the rule."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from parity_tests.cases import Case
from parity_tests.cases.memory import NO_LEAK
from parity_tests.ports.explain.sighting import Sighting
from parity_tests.ports.explain.symptoms import field_of
from parity_tests.ports.findings import Finding, Harm, Kind, Row
from parity_tests.ports.grade.known import Change
from parity_tests.ports.run.leaks import Leak
from parity_tests.ports.run.lockstep import Trial
from parity_tests.ports.subjects.subject import Launch
from parity_tests.processes.child import describe_tail
from parity_tests.protocol import notation, ops, wire
from parity_tests.protocol.notation import text_of, values_in
from python_ref.state.operators import rules

REPLAY_FOLDER = ".amp-parity"
_MOST_ROWS = 6
_HARMS: dict[str, Harm] = {
    "parameters": "weights",
    "optimizer": "optimizer",
    "scale": "scale",
    "leak": "leak",
    "gradients": "gradients",
    "buffer": "gradients",
    "loss_changed": "loss",
    "output": "output",
    "dtypes": "output",
    "autocast": "autocast",
    "state": "saved state",
    "rejected": "rejection",
}


@dataclass(frozen=True)
class Explainer:
    oracle: str
    oracle_title: str  # with its version
    port: str
    launch: Launch
    flags: tuple[str, ...]  # that name the port and the oracle
    torch_version: str
    whose_rule: str  # the label of a case's rule

    def divergence(self, sighting: Sighting, cause: Case, is_typical: bool) -> Finding:
        program = sighting.program
        want, got = sighting.expected[-1], sighting.trial.run.observations[-1]
        said = {self.oracle: want.message, self.port: got.message}
        notes = [f"{name}: {message}" for name, message in said.items() if message]
        if isinstance(last := program[-1], ops.RunOperator):
            rule = rules(last.device, self.torch_version).get(last.operator, "none")
            notes.append(f"The rule of {last.operator} on {last.device} is: {rule}.")
        if not sighting.is_repeatable:
            notes.append(
                "It did not differ so when run again: the port keeps state from one program to "
                "the next, or is not deterministic."
            )
        paths = [difference.path for difference in sighting.differences]
        paths.sort(key=lambda path: field_of(path) != sighting.symptom.field)
        return self._finding(
            "divergence", cause.name, program,
            f"{self.port} differs from {self.oracle_title} after call {len(program)}",
            harm=_HARMS[sighting.symptom.field], rule=cause.rule, whose_rule=self.whose_rule,
            notes=notes, is_typical=is_typical,
            table=(paths, {self.oracle: values_in(want), self.port: values_in(got)}),
        )  # fmt: skip

    def change(self, name: str, trial: Trial, changes: Sequence[Change]) -> Finding:
        index = changes[0].index
        pinned = {change.path: change.old for change in changes if change.index == index}
        want, got = (values_in(seen[index]) for seen in (trial.expected, trial.run.observations))
        field = min(map(field_of, pinned), key=list(_HARMS).index)
        program = trial.program[: index + 1]
        return self._finding(
            "divergence", f"pinned-{field}-at-{program[-1].kind}", program,
            f"{self.port} no longer answers as pinned, after call {index + 1} of {name}",
            harm=_HARMS[field],
            rule="A known failure has changed. If that is meant, run --write-known-failures.",
            table=(list(pinned), {
                self.oracle: {path: text_of(want.get(path)) for path in pinned},
                "pinned": pinned,
                self.port: {path: text_of(got.get(path)) for path in pinned},
            }),
        )  # fmt: skip

    def surprise(
        self, case: Case, trial: Trial, index: int, wanted: Mapping[str, object]
    ) -> Finding:
        want, got = (case.values_after(index, s) for s in (trial.expected, trial.run.observations))
        return self._finding(
            "divergence", case.name, case.program[: index + 1],
            f"{self.port} differs from what {case.name} expects after call {index + 1}",
            harm="expectation", rule=f"The values that {case.name} expects must hold.",
            table=(list(wanted), {"expected": wanted, self.oracle: want, self.port: got}),
        )  # fmt: skip

    def leak(self, leak: Leak) -> Finding:
        rates = [f"{rate:.3g} in each {call}" for call, rate in leak.by_call.items()]
        rate = ", ".join(rates) or f"{leak.for_each_loop:.3g} in every three iterations"
        finding = self._finding(
            "divergence", NO_LEAK.name, [], f"{self.port} leaks {leak.unit}: {rate}",
            harm="leak", rule=NO_LEAK.rule, whose_rule="The rule",
        )  # fmt: skip
        again = shlex.join(["amp-parity", "check", "-k", NO_LEAK.name, *self.flags])
        return replace(finding, replay_file="", again=again)

    def scope_remark(self, pointers: float) -> str:
        return (
            f"{self.port} leaves about {pointers / 3:.3g} pointers in each iteration for the "
            "caller's PointerScope to free. That is no failure, but a loop with no scope runs out "
            "of memory."
        )

    def breakdown(self, trial: Trial) -> Finding:
        program = trial.program[: len(trial.run.observations) + 1]
        cause = f"breakdown-on-{program[-1].kind}" if trial.run.was_asked else "given-up"
        call = notation.call(program[-1])
        return self._finding(
            "breakdown", cause, program,
            f"{self.port} {trial.run.trouble}, on call {len(program)}: {call}",
            harm="breakdown", notes=describe_tail(trial.run.tail).strip().splitlines(),
        )  # fmt: skip

    def _finding(
        self,
        kind: Kind,
        cause: str,
        program: ops.Program,
        headline: str,
        *,
        harm: Harm,
        rule: str = "",
        whose_rule: str = "",
        notes: Sequence[str] = (),
        is_typical: bool = True,
        table: tuple[list[str], Mapping[str, Mapping[str, object]]] = ([], {}),
    ) -> Finding:
        suffix = f".{self.port.lower()}" if self.launch.is_ours else ""
        file = f"{REPLAY_FOLDER}/{cause}{suffix}.json"
        device = [] if self.launch.device == "cpu" else ["--device", self.launch.device]
        paths, columns = table
        if "scale" in paths and "state.scale" in paths:
            paths.remove("state.scale")
        cells = [
            cell for path in paths for cell in _cells(path, [c.get(path) for c in columns.values()])
        ]
        deed = ""
        if cells:
            path, texts = cells[0]
            due = list(columns).index("pinned") if "pinned" in columns else 0
            deed = _deed(path, texts[due], texts[-1])
        return Finding(
            kind, self.port, f"{headline}: it {deed}" if deed else headline, deed, cause, harm,
            [notation.call(op) for op in program], [wire.encode(op).decode() for op in program],
            file, shlex.join(["amp-parity", "replay", file, *self.flags, *device]),
            rule, whose_rule, list(columns), [_row(*cell) for cell in cells[:_MOST_ROWS]],
            list(notes), is_typical,
        )  # fmt: skip


def _cells(path: str, values: Sequence[object]) -> Iterator[tuple[str, list[str]]]:
    """Yields the values as text, and for a tensor each element that differs."""
    lists = [value for value in values if isinstance(value, list)]
    if len(lists) == len(values) and len(set(map(len, lists))) == 1:
        for index, elements in enumerate(zip(*lists, strict=True)):
            if len(set(map(repr, elements))) > 1:
                yield from _cells(f"{path}[{index}]" if len(lists[0]) > 1 else path, elements)
    else:
        yield path, [text_of(value)[:80] for value in values]


def _row(path: str, texts: list[str]) -> Row:
    """A value that is unlike the first shows its bits."""
    return Row(path, [text if text == texts[0] else notation.with_bits(text) for text in texts])


def _deed(path: str, due: str, got: str) -> str:
    if path == "rejected":
        did, should = ("rejects", "accept") if got == "True" else ("accepts", "reject")
        return f"{did} the call, and should {should} it"
    has = f"no {path}" if got == notation.ABSENT else f"{path} = {got}"
    return f"has {has}, and should have {'none' if due == notation.ABSENT else due}"
