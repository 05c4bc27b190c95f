"""The real all-MiniLM-L6-v2, for `amp-parity bench --model`. It needs transformers."""

import torch
import transformers

from parity_tests.bench.minilm import texts


def _minilm(rows, length):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        "sentence-transformers/all-MiniLM-L6-v2", num_labels=2
    )
    names = ("input_ids", "attention_mask", "labels")
    batches = [dict(zip(names, batch, strict=True)) for batch in texts(rows, length)]
    return model, torch.optim.AdamW(model.parameters(), 3e-5), batches


def minilm():
    return _minilm(8, 32)


def minilm_at_batch_2():
    return _minilm(2, 8)
