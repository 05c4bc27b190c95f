"""MiniLM, fine-tuned to tell sentences about food from sentences about the weather."""

import torch
from safetensors.torch import save_file
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding

from python_ref import Recorder

NAME = "sentence-transformers/all-MiniLM-L6-v2"
TOPICS = {0: "food", 1: "weather"}
SENTENCES = [
    ("The soup needs salt.", 0),
    ("These apples are ripe.", 0),
    ("Slice the bread thin.", 0),
    ("We had rice and beans for dinner.", 0),
    ("A storm is coming.", 1),
    ("Fog hides the hills.", 1),
    ("The wind is cold.", 1),
    ("It will rain all day.", 1),
]
QUESTIONS = ["Pass the butter.", "Snow fell in the night."]
EPOCHS = 3

tokenizer = AutoTokenizer.from_pretrained(NAME)


def build():
    torch.manual_seed(0)  # the classifier's weights are new
    model = AutoModelForSequenceClassification.from_pretrained(NAME, id2label=TOPICS).train()
    weights = [p for name, p in model.named_parameters() if not name.endswith("bias")]
    biases = [p for name, p in model.named_parameters() if name.endswith("bias")]
    groups = [{"params": weights}, {"params": biases, "weight_decay": 0}]
    examples = [{**tokenizer(text), "label": label} for text, label in SENTENCES]
    loader = DataLoader(examples, 2, shuffle=True, collate_fn=DataCollatorWithPadding(tokenizer))
    return model, torch.optim.AdamW(groups, 1e-4), loader


def train():
    torch.set_num_threads(1)
    model, optimizer, loader = build()
    batches = [batch for _ in range(EPOCHS) for batch in loader]
    for step, batch in enumerate(batches, 1):
        save_file(dict(batch), f"batch-{step}.safetensors")
    questions = tokenizer(QUESTIONS, padding=True, return_tensors="pt")
    save_file(dict(questions), "questions.safetensors")

    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**18)
    torch.manual_seed(1)  # only now, so that dropout alone draws from it, as in Java
    with Recorder("python.jsonl", model, [optimizer], scaler) as recorder:
        for step, batch in enumerate(batches, 1):
            recorder.inputs(batch)
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = model(**batch).loss
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            recorder.record(loss)
            print(f"step {step}  loss {loss.item():.4f}")


if __name__ == "__main__":
    train()
