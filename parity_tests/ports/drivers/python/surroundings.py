"""What else of libtorch's a training loop depends on."""

import torch

from parity_tests.protocol.answers import Output


def reset() -> None:
    torch.default_generator.manual_seed(0)
    torch.set_grad_enabled(True)


def look() -> Output:
    """Dropout's next number; whether there are gradients; the default dtype's size; threads."""
    number = torch.rand(1)
    settings = torch.is_grad_enabled(), number.element_size(), torch.get_num_threads()
    return Output("float64", [number.item(), *map(float, settings)])
