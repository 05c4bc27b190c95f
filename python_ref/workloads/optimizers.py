"""Four copies of one small regression, each with another optimizer."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from python_ref.workloads.settings import Settings
from python_ref.workloads.workload import Phase, Workload, adam

RATE = 0.01


class Regression(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden = nn.Linear(1, 20)
        self.head = nn.Linear(20, 1)

    def loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return functional.mse_loss(self.head(self.hidden(inputs).relu()), labels)


def build(settings: Settings) -> Workload:
    kinds: dict[str, Callable[[nn.Module], torch.optim.Optimizer]] = {
        "sgd": lambda net: torch.optim.SGD(net.parameters(), RATE, foreach=False),
        "momentum": lambda net: torch.optim.SGD(net.parameters(), RATE, 0.8, foreach=False),
        "rmsprop": lambda net: torch.optim.RMSprop(net.parameters(), RATE, 0.9, foreach=False),
        "adam": lambda net: adam(net, RATE, settings, betas=(0.9, 0.99)),
    }
    model, phases = nn.ModuleDict(), []
    for name, optimizer in kinds.items():
        torch.manual_seed(settings.seed)  # so that all four start alike
        model[name] = net = Regression().to(settings.device)
        phases.append(Phase(name, net, optimizer(net), net.loss))
    x = torch.linspace(-1, 1, 1000 if settings.is_full else 200).unsqueeze(1)
    return Workload(
        model, TensorDataset(x, (x * x).add(torch.randn_like(x), alpha=0.1)), 32, phases
    )
