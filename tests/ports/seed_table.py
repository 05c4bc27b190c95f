"""python -m tests.ports.seed_table [REGEX] gives each planted fault a whole check.

At default settings, each fault must print its rule, in a short program, and be green once pinned.
Nine in ten must give one entry, pairs must show both, and the faithful port
must raise no alarm.
"""

import re
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import chain
from pathlib import Path

from tests.ports.planted import faithful
from tests.ports.planted.pairs import PAIRS
from tests.ports.planted.ruinous import LEAK
from tests.ports.planted.switch import FAULTS
from tests.ports.planted.trials import causes, planting

SEEDS, SHORT = range(20), 12
# These cannot be shown in fewer calls.
NEEDS_MORE = {"stops backing off after ten", "nests 16 deep at most"}


def alone(name, plant):
    fault = FAULTS[name]
    idle = "scaler" if fault.GradScaler is faithful.GradScaler else "autocast"
    check = partial(plant, name, keyword="memory" if fault.case == LEAK else f"not search-{idle}")
    report = check()
    calls = [len(f.shortest.calls) for f in report.faults if f.shortest.cause == fault.rule]
    with tempfile.TemporaryDirectory() as folder:
        report.pinned.write(known := Path(folder, "known.txt"))
        pinned = check(known=known)
    is_good = calls and (calls[0] <= SHORT or name in NEEDS_MORE) and pinned
    is_found = any(o.area == "search" and o.status == "failed" for o in report.outcomes)
    print(name, causes(report), calls, causes(pinned), "" if is_good else "BAD", flush=True)
    return {
        "bad": not is_good,
        "faults": 1,
        "one entry": len(report.faults) == 1,
        "searched": is_found,
    }


def together(pair, plant):
    found = causes(plant(*pair))
    is_good = {FAULTS[name].rule for name in pair} <= set(found)
    print(pair, found, "" if is_good else "BAD", flush=True)
    return {"bad": not is_good, "pairs": 1}


def faithful_on(seed, plant):
    report = plant(seed=seed)
    print(seed, report.verdict, flush=True)
    return {"bad": not report, "seeds": 1, "faithful ops": report.compared}


def run(trials):
    with planting() as plant:
        return [trial(plant) for trial in trials]


def main(pattern=""):
    kinds = {alone: FAULTS, together: PAIRS, faithful_on: SEEDS}
    trials = [
        partial(kind, item)
        for kind, items in kinds.items()
        for item in items
        if re.search(pattern, f"{kind.__name__} {item}")
    ]
    totals = Counter()
    with ProcessPoolExecutor(2) as workers:
        for counts in chain.from_iterable(workers.map(run, [trials[::2], trials[1::2]])):
            totals.update(counts)
    print(dict(totals))
    return not totals["bad"] and totals["one entry"] >= 0.9 * totals["faults"]


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
