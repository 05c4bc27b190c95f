"""python -m tests.seed_table [REGEX]: prints the table of docs/detection.md, or fails.

For each planted fault, at default settings: is it caught on 5 seeds, how short is its program, does
the search alone find it, and is the run green once its failing cases are listed as known?
"""

import re
import sys
from functools import cache

from parity_tests.cases import CASES
from parity_tests.harness.findings import faults_in
from parity_tests.harness.search import DEFAULT_EXAMPLES, parts
from parity_tests.protocol import wire
from parity_tests.protocol.features import Feature
from tests.planted import faithful
from tests.planted.switch import FAULTS
from tests.planted.trials import planting

SEEDS, FAITHFUL_SEEDS, SHORT = range(5), range(20), 12
# These cannot be shown in fewer calls.
NEEDS_MORE = {"stops backing off after ten", "nests 16 deep at most"}


@cache
def batches_of(part):
    return list(part.batches(frozenset(Feature)))


def remember_torchs_answers(oracle):
    """Every fault is tried on the same programs."""
    run, known = oracle.run, {}

    def remembering(programs):
        if sum(map(len, programs)) < 300:
            return run(programs)
        if (key := wire.encode(programs)) not in known:
            known[key] = run(programs)
        return known[key]

    oracle.run = remembering


def first_finding(judge, fault, seed, examples=DEFAULT_EXAMPLES):
    idle = "scaler" if fault.GradScaler is faithful.GradScaler else "autocast"
    for part in parts(examples, seed):
        for batch in batches_of(part) if part.search != idle else []:
            for few in (batch[:8], batch[8:]):
                if findings := judge.search(part.name, [few]).findings:
                    return min(findings, key=lambda finding: len(finding.calls))
    return None


def row(plant, fault):
    judge = plant(fault.name)
    failed = [outcome for outcome in judge.check_cases(CASES) if outcome.status == "failed"]
    faults = faults_in(failed)
    by_case = min((len(f.shortest.calls) for f in faults), default=None)
    found = [first_finding(judge, fault, seed) for seed in SEEDS]
    lengths = [len(finding.calls) for finding in found if finding]
    listed = plant(fault.name, known_failures={outcome.name: "known" for outcome in failed})
    left = first_finding(listed, fault, SEEDS[0], examples=75)
    is_good = by_case and (by_case <= SHORT or fault.name in NEEDS_MORE) and not left
    searched = f"{len(lengths)} of {len(SEEDS)}"
    cells = [fault.name, len(failed), len(faults), by_case, searched, max(lengths, default="-")]
    print("|", " | ".join(map(str, cells)), "|", "" if is_good else f"BAD {left}", flush=True)
    return is_good


def false_alarms(plant):
    judge, alarms, compared = plant(""), 0, 0
    for seed in FAITHFUL_SEEDS:
        for part in parts(DEFAULT_EXAMPLES, seed):
            outcome = judge.search(part.name, part.batches(judge.offers))
            alarms += outcome.status != "passed"
            compared += outcome.compared
    print(f"{alarms} false alarms on {len(FAITHFUL_SEEDS)} seeds, in {compared:,} ops")
    return alarms


def main(text=""):
    with planting() as plant:
        alarms = 0 if text else false_alarms(plant)
        remember_torchs_answers(plant("").lockstep.oracle)
        good = [row(plant, fault) for name, fault in FAULTS.items() if re.search(text, name)]
    return all(good) and not alarms


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
