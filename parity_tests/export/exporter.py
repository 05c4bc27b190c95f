"""This surveys a model, writes its file, and says what Java will refuse."""

from collections.abc import Iterator
from pathlib import Path

from parity_tests.export import model_file, pretrained
from parity_tests.export.batch import Batch
from parity_tests.export.capture.origins import varies
from parity_tests.export.capture.tape import Shared
from parity_tests.export.function import Setup
from parity_tests.export.graph import in_words, is_two_sided
from parity_tests.export.nodes import name_of
from parity_tests.export.survey import Call, Survey
from parity_tests.export.weights import Weights
from parity_tests.output.text import count
from python_ref._operators import Places

_MOST_CONDITIONS = 3


def export(setup: Setup, batches: Iterator[Batch], precision: str, file: Path) -> list[str]:
    """Returns what there is to say about the exported model."""
    model = setup.model
    shared = Shared(Weights(model), Places(model))
    calls = Survey(setup, precision, shared).run(batches)
    folder = pretrained.describe(model)
    model_file.write(file, precision, calls, shared, folder)
    notes = list(_notes(calls, shared))
    if folder and "refusal" in folder:
        notes.append(f"Java refuses savePretrained. {folder['refusal']}")
    if at_rest := sum(not module.training for module in model.modules()):
        notes.append(
            f"Java keeps {count(at_rest, 'module')} in evaluation mode, even after train(true)."
        )
    return notes


def _notes(calls: list[Call], shared: Shared) -> Iterator[str]:
    training = calls[0]
    inputs = (f"{name} ({name_of(dtype)}, rank {rank})" for name, dtype, rank in training.inputs)
    yield f"Its inputs are {', '.join(inputs)}."
    for call in calls:
        if not call.situation.has_labels and not call.refusal:
            yield f"It also predicts from {', '.join(name for name, *_ in call.inputs)} alone."
            break
    # Most checks hold for all inputs. A later batch may well fail one of these two kinds.
    open_ones = [it for it in training.graph.conditions() if not is_two_sided(it)]
    fixed = {str(shared.place_of(it)): in_words(it) for it in open_ones if it["op"] == "switch"}
    for place, words in list(fixed.items())[:_MOST_CONDITIONS]:
        yield f"Java refuses a batch unless {words} in {place}."
    on_values = {shared.place_of(it).line: None for it in open_ones if varies(it["origin"])}
    if lines := ", ".join(filter(None, list(on_values)[:_MOST_CONDITIONS])):
        yield (
            f"Python decides on tensors' values at {lines}. Java refuses a batch that goes "
            "another way there than all that export has tried."
        )
    refused: dict[str, list[str]] = {}
    for call in (call for call in calls if call.refusal):
        refused.setdefault(call.refusal, []).append(str(call.situation))
    for reason, ways in refused.items():
        yield f"Java refuses {'; '.join(dict.fromkeys(ways))}. {reason}"
