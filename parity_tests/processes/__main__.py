"""Every Python child of ours starts here: python -m parity_tests.processes MODULE [ARGUMENT ...]

This calls the module's `main(channel, *arguments)`, and ends the process however that went.
"""

import gc
import os
import sys
import traceback
from importlib import import_module

from parity_tests.errors import CouldNotRun
from parity_tests.processes.channel import Channel

status, channel = 1, Channel()
try:
    gc.disable()  # importing torch makes many objects, and next to no garbage
    module = import_module(sys.argv[1])
    gc.freeze()  # or every collection walks all of torch
    gc.enable()
    module.main(channel, *sys.argv[2:])
    status = 0
except CouldNotRun as refusal:
    channel.report(str(refusal), "refusal")
except SystemExit as leaving:
    print(leaving.code, file=sys.stderr)
except BaseException:
    traceback.print_exc()
sys.stderr.flush()
os._exit(status)  # in an orderly shutdown, libtorch's and the JVM's threads can fault or hang
