"""This fine-tunes the top of the T5 that is named on the command line, in float16 on a GPU."""

import sys

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

PAIRS = [
    ("translate English to German: The kettle is on the stove.", "Der Kessel steht auf dem Herd."),
    ("translate English to German: We missed the last train.", "Wir haben den Zug verpasst."),
]

tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForSeq2SeqLM.from_pretrained(sys.argv[1]).cuda().train()
top = model.requires_grad_(False).decoder.block[-1].requires_grad_(True)
optimizer = torch.optim.AdamW(top.parameters(), lr=1e-4)
scaler = torch.amp.GradScaler(init_scale=64.0)
sources, targets = zip(*PAIRS, strict=True)
batch = tokenizer(sources, text_target=targets, padding=True, return_tensors="pt").to("cuda")

for _ in range(3):
    optimizer.zero_grad()
    with torch.autocast("cuda", torch.float16):
        loss = model(**batch).loss
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
