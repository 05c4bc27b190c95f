"""This small language model has the traits that make export hard. It is given as a user's is."""

import torch
from torch import Tensor, nn
from torch.nn import functional

_WORDS, _WIDTH = 23, 16


class Sample(nn.Module):
    angles: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(_WORDS, _WIDTH)
        self.places = nn.Embedding(12, _WIDTH).requires_grad_(False)
        self.mix = nn.Sequential(nn.Conv1d(_WIDTH, _WIDTH, 3, padding=1), nn.BatchNorm1d(_WIDTH))
        self.layer = nn.TransformerEncoderLayer(_WIDTH, 2, 32, batch_first=True)
        self.head = nn.Linear(_WIDTH, _WORDS, bias=False)
        self.head.weight = self.words.weight
        self.register_buffer("angles", torch.rand(1, _WIDTH), persistent=False)

    def forward(self, tokens: Tensor, is_padding: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        positions = torch.arange(tokens.shape[1])
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            waves = (positions[:, None].float() @ self.angles).sin()
        hidden = self.words(tokens) + self.places(positions) + waves
        hidden = hidden + self.mix(hidden.transpose(1, 2)).transpose(1, 2)
        logits = self.head(self.layer(hidden, src_key_padding_mask=is_padding))
        losses = functional.cross_entropy(
            logits.transpose(1, 2), tokens.roll(1, 1), reduction="none"
        )
        return (losses * ~is_padding * weight[:, None]).mean(), logits


def build() -> tuple[object, ...]:
    model = Sample()
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW([p for p in trained if p.dim() > 1])
    optimizer.add_param_group({"params": [p for p in trained if p.dim() == 1], "weight_decay": 0})
    batches = []
    for rows, length in ((4, 6), (4, 9), (4, 5), (1, 7)):
        is_padding = torch.arange(length) >= torch.randint(3, length + 1, (rows, 1))
        batches.append((torch.randint(_WORDS, (rows, length)), is_padding, torch.rand(rows)))
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, [0.01, 0.03], total_steps=10**6, pct_start=1e-5
    )
    return model, optimizer, batches, scheduler
