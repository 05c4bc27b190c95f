"""Turns plain glyphs into bold, grainy ones: a U-Net and a discriminator under one scaler."""

from collections import deque

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from python_ref.workloads.settings import Settings
from python_ref.workloads.workload import Phase, Workload, adam


class Encoder(nn.Module):
    """Both networks start by halving the image twice."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.down1 = nn.Conv2d(1, width, 4, 2, 1)
        self.down2 = nn.Conv2d(width, 2 * width, 4, 2, 1)
        self.down_norm = nn.BatchNorm2d(2 * width)

    def features(self, image: Tensor) -> tuple[Tensor, Tensor]:
        fine = functional.leaky_relu(self.down1(image), 0.2)
        return fine, functional.leaky_relu(self.down_norm(self.down2(fine)), 0.2)


class Painter(Encoder):
    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.up1 = nn.ConvTranspose2d(2 * width, width, 4, 2, 1)
        self.up_norm = nn.BatchNorm2d(width)
        self.up2 = nn.ConvTranspose2d(2 * width, 1, 4, 2, 1)

    def forward(self, image: Tensor) -> Tensor:
        fine, coarse = self.features(image)
        restored = self.up_norm(self.up1(coarse)).relu()
        return torch.tanh(self.up2(torch.cat([restored, fine], 1)))


class Critic(Encoder):
    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.head = nn.Conv2d(2 * width, 1, 4, 2, 1)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        fine, coarse = self.features(image)
        return self.head(coarse), fine, coarse


class Gan(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.generator = Painter(width)
        self.discriminator = Critic(width)
        self._generated: deque[Tensor] = deque()  # from one phase to the next

    def generator_loss(self, plain: Tensor, styled: Tensor) -> Tensor:
        painted = self.generator(plain)
        self._generated.append(painted.detach())
        _, fine, coarse = self.discriminator(painted)
        _, real_fine, real_coarse = self.discriminator(styled)
        l1 = functional.l1_loss
        features = l1(fine, real_fine.detach()) + l1(coarse, real_coarse.detach())
        return l1(painted, styled) + features * 0.05  # 0.1 times their mean

    def discriminator_loss(self, plain: Tensor, styled: Tensor) -> Tensor:
        """The generated image is what is detached. Detaching the verdict would teach it nothing."""
        return (self._against(0.9, styled) + self._against(0.1, self._generated.popleft())) / 2

    def _against(self, label: float, image: Tensor) -> Tensor:
        logits = self.discriminator(image)[0].float()
        return functional.binary_cross_entropy_with_logits(logits, torch.full_like(logits, label))


def glyphs(count: int, side: int) -> TensorDataset:
    plain = torch.rand(count, 1, 4, 4).round()
    plain = plain.repeat_interleave(side // 4, 2).repeat_interleave(side // 4, 3)
    bold = torch.maximum(plain, plain.roll(1, 3))
    return TensorDataset(plain - 0.5, (bold - 0.5).add(torch.randn_like(bold), alpha=0.25))


def build(settings: Settings) -> Workload:
    width, side, batch_size = (32, 32, 16) if settings.is_full else (4, 8, 4)
    model, betas = Gan(width).to(settings.device), (0.5, 0.999)
    phases = [
        Phase(name, net, adam(net, 2e-3, settings, betas), loss)
        for name, net, loss in (
            ("generator", model.generator, model.generator_loss),
            ("discriminator", model.discriminator, model.discriminator_loss),
        )
    ]
    return Workload(model, glyphs(5 * batch_size - 1, side), batch_size, phases)
