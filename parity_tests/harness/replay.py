"""Replay files: one program each, as versioned JSON."""

import sys
from collections.abc import Iterable
from pathlib import Path

from parity_tests.harness.findings import Finding

FORMAT, VERSION = "amp-parity-replay", 1


def write_replays(findings: Iterable[Finding]) -> None:
    for finding in findings:
        calls = ",\n".join(f"    {op}" for op in finding.program)
        head = f'  "format": "{FORMAT}",\n  "version": {VERSION},'
        path = Path(finding.replay_file)
        try:
            path.parent.mkdir(exist_ok=True)
            path.write_text(f'{{\n{head}\n  "program": [\n{calls}\n  ]\n}}\n', encoding="utf-8")
        except OSError as error:  # the verdict matters more than the file
            print(f"Cannot write {path}: {error.strerror}.", file=sys.stderr)
