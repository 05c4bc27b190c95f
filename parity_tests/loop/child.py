"""The check in a child process, which may print, crash or hang as it likes."""

import json
from contextlib import closing

import msgspec

from parity_tests.errors import CouldNotRun
from parity_tests.loop.report import LoopReport
from parity_tests.processes import launches
from parity_tests.processes.child import Child, Trouble, describe_tail

_START_SECONDS = 600  # importing torch is not the loop's time


def check_in_a_child(loop: str, timeout: float) -> LoopReport:
    module, _, function = loop.partition(":")
    if not function.isidentifier():
        raise CouldNotRun(f"This takes MODULE:FUNCTION, such as my_loop:train, and not {loop!r}.")
    command = *launches.module("loop"), launches.module_name(module), function
    with closing(Child(command)) as child:
        message, patience = {"progress": "while torch was imported"}, float(_START_SECONDS)
        while where := message.get("progress"):
            try:
                message, patience = json.loads(next(child.answers(patience))), timeout
            except Trouble as trouble:
                what = f"{trouble} {where}."
                if what.startswith("gave no answer"):
                    what = f"hung for {patience:g} s {where}. If it is only slow, raise --timeout."
                raise CouldNotRun(f"{loop} {what}{describe_tail(child.tail)}") from None
    if "refusal" in message:
        raise CouldNotRun(message["refusal"])
    return msgspec.convert(message["result"], LoopReport)
