"""The files that users write and keep, and the ones of ours that must not go stale."""

import math

import pytest

from parity_tests import KnownFailures
from parity_tests.errors import CouldNotRun
from parity_tests.ports.replay import read_replay
from parity_tests.ports.text_files import SIZE_LIMIT
from parity_tests.protocol import ops
from tests.support import AMP_PARITY, assert_the_vectors_are_current

KNOWN = """version: 2
# clamped
scale-has-no-floor: on purpose
    Calls 3-4: Scale, state.scale = 1.0  # not 0.5
test_case[defaults] we start at 8
"""
REPLAY = """{"format": "amp-parity-replay", "version": 1, "program": [
{"op": "new_scaler", "init_scale": 1},
{"op": "backward", "gradients": {"p": ["inf"]}}
]}
"""
AS_SAVED = {
    "plain": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "spaces": lambda text: ("\n " + text.replace("\n", " \t\n\n  ")).encode(),
}


def read_known_failures(file):
    return list(KnownFailures.read(file).cases([]))


@pytest.mark.parametrize("saved", AS_SAVED.values(), ids=AS_SAVED)
def test_files_read_the_same_however_they_were_saved(tmp_path, saved):
    (file := tmp_path / "file").write_bytes(saved(KNOWN.replace("scale-has", "Scale-Has")))
    entries = KnownFailures.read(file).entries
    assert {name: (entry.reason, len(entry.pins)) for name, entry in entries.items()} == {
        "scale-has-no-floor": ("on purpose", 4),
        "defaults": ("we start at 8", 0),
    }
    assert entries["scale-has-no-floor"].pins[3, "scale"] == ("1.0", "not 0.5")
    file.write_bytes(saved(REPLAY))
    assert read_replay(file) == [ops.NewScaler(1.0), ops.Backward({"p": [math.inf]})]


@pytest.mark.parametrize(
    ("read", "text", "words"),
    [
        (
            read_known_failures,
            "\nscale-has-no-flor: x",
            "line 2: .* Did you mean scale-has-no-floor",
        ),
        (read_known_failures, "defaults", "line 1: defaults has no reason"),
        (read_known_failures, "search-scaler-1: x\nseed 0: 12=34", "line 2: cannot read"),
        (read_known_failures, "version: 4", "Upgrade"),
        (read_known_failures, "defaults: x\ncall 9-2: scale = 1", "line 2: cannot read"),
        (read_known_failures, "defaults: x\ncall 99: scale = 1", "fewer calls"),
        (read_known_failures, "defaults: x\n" + "calls 1-20000: a = 1\n" * 99, "over 1,000,000"),
        (read_known_failures, 'found-x: x\n{"op": "step"}', "step cannot come here"),
        (read_known_failures, KNOWN + "scale-has-no-floor: again", "listed twice"),
        (read_known_failures, "!!!", "line 1: cannot read"),
        (read_known_failures, "#" * (SIZE_LIMIT + 1), "over the limit"),
        (read_replay, "", "line 1, column 1: not JSON"),
        (read_replay, REPLAY.replace("1},", "1}"), "line 3, column 1: not JSON"),
        (read_replay, "[" * 100_000, "lacks"),
        (read_replay, REPLAY.replace('"version": 1', '"version": 2'), "Upgrade"),
        (read_replay, REPLAY.replace('"version": 1', '"version": "1"'), '"1", not 1. Write'),
        (read_replay, REPLAY.replace("backward", "forwards"), "call 2: .*forwards"),
        (read_replay, REPLAY.replace("init_scale", "scale"), "call 1: new_scaler has no scale"),
        (read_replay, REPLAY.replace('"p"', '"z"'), "call 2: backward cannot come here"),
    ],
    ids=range(19),
)
def test_a_malformed_file_gets_its_name_position_and_cause(tmp_path, read, text, words):
    (file := tmp_path / "mine.txt").write_text(text)
    with pytest.raises(CouldNotRun, match=f"mine.txt.*{words}"):
        read(file)


def test_another_encoding_is_refused_with_the_fix(tmp_path):
    (file := tmp_path / "mine.txt").write_text(KNOWN, encoding="utf-16")
    with pytest.raises(CouldNotRun, match="Save it as UTF-8"):
        KnownFailures.read(file)


def test_the_committed_vectors_are_current(tmp_path):
    assert_the_vectors_are_current(AMP_PARITY, "2.10", tmp_path)
