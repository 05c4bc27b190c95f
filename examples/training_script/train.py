"""Trains a small GPT on this file's own text, on a GPU. It knows nothing of amp-parity."""

import argparse
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

parser = argparse.ArgumentParser()
parser.add_argument("--iterations", type=int, default=20)
parser.add_argument("--dtype", choices=["float16", "bfloat16"], default="float16")
parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.pt"))
arguments = parser.parse_args()

WIDTH, HEADS, LENGTH, BATCH, ACCUMULATE = 64, 2, 32, 4, 2


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.project = nn.Linear(WIDTH, WIDTH)
        self.mix = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.attend(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        heads = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.project(heads.transpose(1, 2).flatten(2))
        return x + self.mix(x)


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, WIDTH)
        self.positions = nn.Parameter(torch.zeros(LENGTH, WIDTH))
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.blocks(self.tokens(tokens) + self.positions))


windows = torch.tensor(list(Path(__file__).read_bytes())).unfold(0, LENGTH + 1, 1)
dtype = getattr(torch, arguments.dtype)
model = torch.compile(GPT().cuda())
optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
scaler = torch.amp.GradScaler(enabled=dtype == torch.float16)

for iteration in range(arguments.iterations):
    for _ in range(ACCUMULATE):
        text = windows[torch.randint(len(windows), (BATCH,))].pin_memory().cuda(non_blocking=True)
        with torch.autocast("cuda", dtype):
            loss = functional.cross_entropy(model(text[:, :-1]).mT, text[:, 1:])
        scaler.scale(loss / ACCUMULATE).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    print(f"iteration {iteration}: loss {loss.item():.3f}")

torch.save(model.state_dict(), arguments.checkpoint)
