"""Loops on accelerate and Lightning Fabric, whose packages are in frameworks.txt."""

import torch
from accelerate import Accelerator
from lightning_fabric import Fabric
from lightning_fabric.plugins import MixedPrecision
from torch.nn.functional import mse_loss

from tests.loop.loops.parts import batches, setup


def _on_accelerate(clip):
    accelerator = Accelerator(cpu=True, mixed_precision="fp16", gradient_accumulation_steps=2)
    # On a CPU it makes no scaler. These two are what it sets on a GPU.
    accelerator.scaler, accelerator.native_amp = torch.amp.GradScaler("cpu"), True
    model, optimizer, _ = setup()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    for x, y in batches(16):
        with accelerator.accumulate(model):
            accelerator.backward(mse_loss(model(x), y))
            if accelerator.sync_gradients:
                (clip or accelerator.clip_grad_norm_)(model.parameters(), 0.1)  # clips
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    return model


def accelerate():
    return _on_accelerate(None)


def accelerate_with_torchs_clipping():
    return _on_accelerate(torch.nn.utils.clip_grad_norm_)


def _on_fabric(clip, **options):
    # On a CPU, precision="16-mixed" would turn into bfloat16, which has no scaler.
    fabric = Fabric(accelerator="cpu", plugins=MixedPrecision("16-mixed", "cpu"))
    model, optimizer = fabric.setup(*setup()[:2])
    front = fabric.setup_module(torch.nn.LayerNorm(4))  # Fabric casts what passes between the two
    optimizer.add_param_group({"params": front.parameters()})
    for x, y in batches(8):
        optimizer.zero_grad()
        fabric.backward(mse_loss(model(front(x)), y))
        if clip:
            clip(model.parameters(), 0.1)  # clips
        else:
            fabric.clip_gradients(model, optimizer, max_norm=0.1, **options)
        optimizer.step()
    return model


def fabric():
    return _on_fabric(None, error_if_nonfinite=False)


def fabric_with_its_default_clipping():
    return _on_fabric(None)


def fabric_with_torchs_clipping():
    return _on_fabric(torch.nn.utils.clip_grad_norm_)
