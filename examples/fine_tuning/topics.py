"""MiniLM, fine-tuned to tell sentences about food from sentences about the weather."""

import torch
from safetensors.torch import save_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from python_ref import Recorder

NAME = "sentence-transformers/all-MiniLM-L6-v2"
PAIRS = [
    ["The soup needs salt.", "It will rain all day."],
    ["Bake the bread slowly.", "A storm is coming."],
    ["These plums are ripe.", "Fog hides the hills today."],
]
STEPS = 15


class Topics(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=2).train()

    def forward(self, tokens, mask, labels):
        result = self.net(input_ids=tokens, attention_mask=mask, labels=labels)
        return result.loss, result.logits


def build():
    torch.manual_seed(0)  # the classifier's weights are new
    model, tokenizer = Topics(), AutoTokenizer.from_pretrained(NAME)
    encoded = [tokenizer(pair, padding=True, return_tensors="pt") for pair in PAIRS]
    batches = [(e.input_ids, e.attention_mask, torch.tensor([0, 1])) for e in encoded]
    return model, torch.optim.AdamW(model.parameters(), 1e-4), batches


def train():
    torch.set_num_threads(1)
    model, optimizer, batches = build()
    named = {
        f"{i}.{j}": tensor for i, batch in enumerate(batches) for j, tensor in enumerate(batch)
    }
    save_file(named, "batches.safetensors")
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**18)
    torch.manual_seed(1)  # for dropout
    with Recorder("python.jsonl", model, [optimizer], scaler) as recorder:
        for step in range(STEPS):
            batch = batches[step % len(batches)]
            recorder.inputs(*batch)
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss, _ = model(*batch)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            recorder.record(loss)
            print(f"step {step + 1}  loss {loss.item():.4f}")


if __name__ == "__main__":
    train()
