"""This text classifier has the layers and the sizes of all-MiniLM-L6-v2, and random weights.

It is given as a user's model is, and needs neither a download nor transformers.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

_WORDS, _PLACES, _WIDTH, _HEADS, _LAYERS, _DROPOUT = 30522, 512, 384, 12, 6, 0.1


class _Residual(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.dense, self.dropout = nn.Linear(inputs, _WIDTH), nn.Dropout(_DROPOUT)
        self.norm = nn.LayerNorm(_WIDTH, 1e-12)

    def forward(self, branch: Tensor, hidden: Tensor) -> Tensor:
        output: Tensor = self.norm(self.dropout(self.dense(branch)) + hidden)
        return output


class _Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(_WIDTH, _WIDTH) for _ in range(3))
        self.after_attention = _Residual(_WIDTH)
        self.widen, self.narrow = nn.Linear(_WIDTH, 4 * _WIDTH), _Residual(4 * _WIDTH)

    def forward(self, hidden: Tensor, mask: Tensor) -> Tensor:
        rows, length, _ = hidden.shape
        query, key, value = (
            project(hidden).view(rows, length, _HEADS, -1).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        dropout = _DROPOUT if self.training else 0.0
        attended = functional.scaled_dot_product_attention(query, key, value, mask, dropout)
        hidden = self.after_attention(attended.transpose(1, 2).reshape(rows, length, -1), hidden)
        output: Tensor = self.narrow(functional.gelu(self.widen(hidden)), hidden)
        return output


class MiniLM(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.places, self.kinds = (
            nn.Embedding(rows, _WIDTH) for rows in (_WORDS, _PLACES, 2)
        )
        self.norm, self.dropout = nn.LayerNorm(_WIDTH, 1e-12), nn.Dropout(_DROPOUT)
        self.layers = nn.ModuleList(_Layer() for _ in range(_LAYERS))
        self.pooler, self.head = nn.Linear(_WIDTH, _WIDTH), nn.Linear(_WIDTH, 2)

    def forward(self, tokens: Tensor, mask: Tensor, labels: Tensor) -> Tensor:
        hidden = self.words(tokens) + self.kinds(torch.zeros_like(tokens))
        hidden = self.dropout(self.norm(hidden + self.places(torch.arange(tokens.shape[1]))))
        mask = mask[:, None, None, :].bool()
        for layer in self.layers:
            hidden = layer(hidden, mask)
        pooled = self.dropout(self.pooler(hidden[:, 0]).tanh())
        return functional.cross_entropy(self.head(pooled), labels)


def texts(rows: int, length: int) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Returns batches of tokens, masks and labels. The texts are padded to the longest."""
    mask = torch.arange(length) < torch.linspace(length, length // 2, rows)[:, None]
    return [
        (torch.randint(1, _WORDS, (rows, length)) * mask, mask.long(), torch.randint(2, (rows,)))
        for _ in range(32)
    ]


def _build(rows: int, length: int) -> tuple[object, ...]:
    model = MiniLM()
    return model, torch.optim.AdamW(model.parameters(), 3e-5), texts(rows, length)


def realistic() -> tuple[object, ...]:
    return _build(8, 32)


def small() -> tuple[object, ...]:
    return _build(2, 8)
