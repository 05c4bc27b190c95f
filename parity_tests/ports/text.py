"""Findings as text."""

from textwrap import fill, indent

from parity_tests.output.text import one_line, printable, table
from parity_tests.ports.findings import Fault, Finding, Harm

_MOST_CALLS = 30
_MOST_NAMES = 6
_WORDS: dict[Harm, str] = {
    "weights": "Wrong weights",
    "optimizer": "Wrong use of the optimizer",
    "scale": "Wrong scale",
    "leak": "Leak",
    "loss": "Changed loss",
    "gradients": "Wrong gradients",
    "output": "Wrong output",
    "autocast": "Wrong autocast state",
    "saved state": "Wrong saved state",
    "expectation": "Not as expected",
    "rejection": "Rejected by one side",
    "breakdown": "Broke down",
}


def summary(finding: Finding) -> str:
    """Says what the port did, at which call, and which rule that breaks."""
    where = f" at {finding.calls[-1].partition('(')[0]}()" if finding.calls else ""
    what = finding.headline
    if finding.deed:
        what = f"{finding.subject} {finding.deed}. {finding.labelled_rule}"
    return one_line(f"{_WORDS[finding.harm]}{where}: {what}")


def fault_text(fault: Fault, *, replayable: bool) -> str:
    names = fault.seen_in[:_MOST_NAMES]
    more = len(fault.seen_in) - len(names)
    seen = f"Seen in: {', '.join(names)}{f' and {more} more' if more else ''}"
    lines = [finding_text(fault.shortest, replayable=replayable), f"    {one_line(seen)}"]
    if len(fault.operators) > 1:
        lines.append(indent(fill(f"Operators: {', '.join(fault.operators)}", 96), "    "))
    return "\n".join(lines)


def finding_text(finding: Finding, *, replayable: bool) -> str:
    width = len(str(len(finding.calls)))
    calls = [f"{number:>{width}}  {call}" for number, call in enumerate(finding.calls, 1)]
    if len(calls) > _MOST_CALLS:
        calls[5:-20] = [f"... {len(calls) - 25} more calls"]
    again = f"Again: {finding.again}" if replayable else ""
    blocks = [
        "\n".join(calls),
        table(finding.table()) if finding.rows else "",
        "\n".join(finding.notes),
        "\n".join(filter(None, [finding.labelled_rule, again])),
    ]
    body = (indent(printable(block), "    ") for block in blocks if block)
    return "\n\n".join([one_line(finding.headline), *body])
