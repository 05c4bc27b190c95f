"""Two encoder layers, the mean over the sequence, and a linear head."""

from torch import Tensor, nn
from torch.nn import functional

from python_ref.workloads.settings import Settings
from python_ref.workloads.workload import Phase, Workload, adam, clusters


class Transformer(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        layers = [nn.TransformerEncoderLayer(width, 4, 2 * width, dropout) for _ in range(2)]
        self.layers = nn.Sequential(*layers)
        self.head = nn.Linear(width, 10)

    def forward(self, inputs: Tensor) -> Tensor:
        logits: Tensor = self.head(self.layers(inputs.transpose(0, 1)).mean(0))
        return logits


def build(settings: Settings) -> Workload:
    length, width, batch_size, lr = (32, 128, 16, 3e-4) if settings.is_full else (4, 16, 6, 3e-3)
    model = Transformer(width, settings.dropout_or(0.1)).to(settings.device)
    phase = Phase(
        "loss", model, adam(model, lr, settings), lambda x, y: functional.cross_entropy(model(x), y)
    )
    return Workload(model, clusters(length, width), batch_size, [phase])
