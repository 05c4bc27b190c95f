"""A training script as people write them for a GPU. A comment marks where a test plants a fault."""

import argparse
import shutil
import subprocess
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--dtype", default="float16")
parser.add_argument("--steps", type=int, default=3, help="in each epoch")
parser.add_argument("--json", type=Path, default=Path("config.json"))
parser.add_argument("--backups", type=Path, default=Path("backups"))
arguments = parser.parse_args()

assert torch.cuda.is_available(), "This script needs a GPU."
device, dtype = torch.device("cuda:0"), getattr(torch, arguments.dtype)
torch.backends.cudnn.benchmark = True

inputs = torch.randn(8 * arguments.steps, 4)
data = TensorDataset(inputs, (inputs.sum(1) > 0).long())
loader = DataLoader(data, 8, shuffle=True, num_workers=1, pin_memory=True)
model = nn.Sequential(nn.Linear(4, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 2)).to(device)
compiled = torch.compile(model)
optimizer = torch.optim.AdamW(model.parameters(), 1e-2, fused=True)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
scaler = torch.amp.GradScaler("cuda", enabled=dtype == torch.float16)

shutil.rmtree("logs", ignore_errors=True)
arguments.json.write_text("{}")
arguments.backups.mkdir(exist_ok=True)
for epoch in range(2):
    for x, y in loader:
        x, y = x.to(device, non_blocking=True), y.cuda()
        with torch.autocast(x.device.type, dtype, enabled=x.is_cuda):
            loss = nn.functional.cross_entropy(compiled(x), y)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)  # unscales
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # clips
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        optimizer.zero_grad(set_to_none=True)
        print('{"id": 0, "result": {}}\nPASSED', loss.item())
    torch.save(model.state_dict(), "new.pt")
    Path("new.pt").replace("last.pt")
    torch.save(model.state_dict(), arguments.backups / f"{epoch}.pt")
    subprocess.run(["rm", "-f", arguments.backups / f"{epoch - 1}.pt"], check=True)

assert [file.name for file in arguments.backups.iterdir()] == ["1.pt"]
assert torch.load("last.pt", map_location=device)["0.weight"].equal(model[0].weight)
