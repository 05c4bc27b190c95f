"""A replay file has one program, as versioned JSON."""

import json
import sys
from pathlib import Path
from typing import Any

import msgspec

from parity_tests.errors import CouldNotRun
from parity_tests.output.kinds import REPLAY
from parity_tests.ports.report import Report
from parity_tests.ports.text_files import MOST_CALLS, read_text
from parity_tests.protocol import ops, wire
from parity_tests.protocol.world import first_objection
from python_ref._files.output import Output, OutputError

FORMAT, VERSION = "amp-parity-replay", 1

_decode: wire.Decoder[ops.Op] = wire.Decoder(ops.Op)


def read_replay(path: Path) -> ops.Program:
    program = []
    for number, call in enumerate(_calls_in(path), 1):
        where = f"{path}, call {number}"
        try:
            op = _decode(json.dumps(call).encode())
        except msgspec.DecodeError as error:
            raise CouldNotRun(f"{where}: {error}. docs/protocol.md lists the ops.") from None
        if unknown := set(call) - {"op", "id", *op.__struct_fields__}:
            fields = ", ".join(op.__struct_fields__) or "none"
            raise CouldNotRun(f"{where}: {op.kind} has no {min(unknown)}. Its fields: {fields}.")
        program.append(op)
    if objection := first_objection(program):
        raise CouldNotRun(f"{path}, {objection}.")
    return program


def _calls_in(path: Path) -> list[Any]:
    fix = "`amp-parity check` writes replay files into .amp-parity/."
    try:
        content = json.loads(read_text(path), parse_constant=str)
    except json.JSONDecodeError as error:
        where = f"{path}, line {error.lineno}, column {error.colno}"
        raise CouldNotRun(f"{where}: not JSON ({error.msg}). {fix}") from None
    except (RecursionError, ValueError):  # nested too deeply, or a number of absurd length
        content = None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise CouldNotRun(f'{path} lacks "format": "{FORMAT}". {fix}')
    if (version := content.get("version")) != VERSION:
        is_later = isinstance(version, int) and version > VERSION
        fix = "Upgrade amp-parity." if is_later else f'Write "version": {VERSION}.'
        raise CouldNotRun(f"{path} has version {json.dumps(version)[:20]}, not {VERSION}. {fix}")
    calls = content.get("program")
    if not isinstance(calls, list) or not 0 < len(calls) <= MOST_CALLS:
        raise CouldNotRun(f'{path}: "program" must be a list of 1 to {MOST_CALLS:,} calls.')
    return calls


def write_replays(report: Report) -> None:
    report.has_replay_files = True
    for fault in (fault for fault in report.faults if fault.program):
        calls = ",\n".join(f"    {wire.encode(op).decode()}" for op in fault.program)
        head = f'  "format": "{FORMAT}",\n  "version": {VERSION},'
        content = f'{{\n{head}\n  "program": [\n{calls}\n  ]\n}}\n'
        try:
            Output(Path(fault.replay_file), REPLAY).write(content.encode())
        except OutputError as error:  # the verdict matters more than the file
            print(error, file=sys.stderr)
