"""The stand-in for the GPU cannot be taken out again, so each test of it runs in a fork."""

import multiprocessing
import traceback
from functools import wraps

import pytest
import torch

from parity_tests.loop import gpu


def started(function, *args):
    """Calls the function in a fork. Returns a function that waits for it and gives its result."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def run():
        torch.set_num_threads(1)
        try:
            sender.send((function(*args), None))
        except BaseException:
            sender.send((None, traceback.format_exc()))

    process = context.Process(target=run)
    process.start()
    sender.close()

    def result():
        try:
            assert receiver.poll(120), "The fork did not end."
            value, failure = receiver.recv()
        finally:
            process.kill()
            process.join()
        if failure:
            pytest.fail(failure, pytrace=False)
        return value

    return result


def on_the_stand_in(test):
    @wraps(test)
    def forked(**parameters):
        def run():
            gpu.install(2)
            test(**parameters)

        started(run)()

    return forked
