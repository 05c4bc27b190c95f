"""Each process of a run appends to a journal, so what it did is known however it ends."""

import os
import pickle
import time
from dataclasses import replace
from pathlib import Path

from parity_tests.loop.recording import Conditions, Place, RecordedStep, Recording


class Writer:
    def __init__(self, mailbox: Path) -> None:
        name = f"{time.monotonic_ns():020}-{os.getpid()}.journal"
        self._file = os.open(mailbox / name, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        self._last = b""

    def append(self, entry: RecordedStep | Place) -> None:
        os.write(self._file, pickle.dumps(entry))

    def update(self, recording: Recording) -> None:
        """Writes all but its steps, if any of that has changed."""
        if (now := pickle.dumps(recording)) != self._last:
            self._last = now
            os.write(self._file, now)


class Reader:
    def __init__(self, file: Path, conditions: Conditions) -> None:
        self.pid = int(file.stem.partition("-")[2])
        self.recording = Recording(conditions)
        self.steps_read = 0
        self._file, self._offset = file, 0

    def catch_up(self) -> None:
        with self._file.open("rb") as stream:
            stream.seek(self._offset)
            while True:
                try:
                    self._take(pickle.load(stream))
                except (EOFError, pickle.UnpicklingError):  # the rest is still being written
                    return
                self._offset = stream.tell()

    def _take(self, entry: RecordedStep | Place | Recording) -> None:
        recording = self.recording
        if isinstance(entry, Recording):
            # Steps that came before the first use of a scaler are not judged.
            steps = recording.steps if entry.has_scaled == recording.has_scaled else []
            self.recording = replace(entry, steps=steps, place=recording.place)
        elif isinstance(entry, Place):
            recording.place = entry
        else:
            if recording.steps:
                entry.before = recording.steps[-1].after  # they are equal, and this saves memory
            recording.steps.append(entry)
            self.steps_read += 1
