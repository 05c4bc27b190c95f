"""A perceptron with two hidden layers."""

from torch import Tensor, nn
from torch.nn import functional

from python_ref.workloads.settings import Settings
from python_ref.workloads.workload import Phase, Workload, adam, clusters


class Mlp(nn.Module):
    def __init__(self, inputs: int, width: int, dropout: float) -> None:
        super().__init__()
        self.first = nn.Linear(inputs, width)
        self.second = nn.Linear(width, width)
        self.head = nn.Linear(width, 10)
        self.dropout = nn.Dropout(dropout)

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = self.dropout(self.first(inputs).relu())
        logits: Tensor = self.head(self.dropout(self.second(hidden).relu()))
        return logits


def build(settings: Settings) -> Workload:
    inputs, width, batch_size = (1024, 4096, 64) if settings.is_full else (32, 32, 16)
    model = Mlp(inputs, width, settings.dropout_or(0)).to(settings.device)
    phase = Phase(
        "loss",
        model,
        adam(model, 1e-3, settings),
        lambda x, y: functional.cross_entropy(model(x), y),
    )
    return Workload(model, clusters(inputs), batch_size, [phase])
