"""A small FNO and U-Net in plain PyTorch, for a layer that is periodic in x, and their deterministic training.

    python examples/pytorch_models.py UNet datasets/convection unet.pt

Each takes two standardised frames of four fields, and gives the change to the second.
"""

import sys

import numpy as np
import torch
from torch import nn
from torch.nn import functional

FIELDS, HISTORY = 4, 2


class Spectral(nn.Module):
    def __init__(self, width: int, modes: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(2, width, width, modes, modes, dtype=torch.complex64) / width**2)
        self.local = nn.Conv2d(width, width, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        spectrum, modes = torch.fft.rfft2(x), self.weight.shape[-1]
        mixed = torch.zeros_like(spectrum)
        for rows, weight in zip((slice(modes), slice(-modes, None)), self.weight, strict=True):
            mixed[:, :, rows, :modes] = torch.einsum("bixy,ioxy->boxy", spectrum[:, :, rows, :modes], weight)
        return functional.gelu(torch.fft.irfft2(mixed, x.shape[2:]) + self.local(x))


class FNO(nn.Module):
    def __init__(self, width: int = 16, modes: int = 12) -> None:
        super().__init__()
        self.lift = nn.Conv2d(HISTORY * FIELDS + 1, width, 1)
        self.blocks = nn.Sequential(*(Spectral(width, modes) for _ in range(4)))
        self.project = nn.Sequential(nn.Conv2d(width, 2 * width, 1), nn.GELU(), nn.Conv2d(2 * width, FIELDS, 1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        height = torch.linspace(-1, 1, x.shape[-1], device=x.device).expand_as(x[:, :1])
        return self.project(self.blocks(self.lift(torch.cat([x, height], dim=1))))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.conv, self.norm = nn.Conv2d(inputs, outputs, 3, stride, padding=(0, 1)), nn.GroupNorm(4, outputs)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return functional.gelu(self.norm(self.conv(functional.pad(x, (0, 0, 1, 1), "circular"))))


class UNet(nn.Module):
    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.first = Block(HISTORY * FIELDS, width)
        self.down = nn.ModuleList(nn.Sequential(Block(w, 2 * w, 2), Block(2 * w, 2 * w)) for w in (width, 2 * width))
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * w, w, 2, 2) for w in (2 * width, width))
        self.merge = nn.ModuleList(Block(w, w) for w in (2 * width, width))
        self.last = nn.Conv2d(width, FIELDS, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = [self.first(x)]
        for down in self.down:
            skips.append(down(skips[-1]))
        x = skips.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(up(x) + skips.pop())
        return self.last(x)


def train(module: nn.Module, runs: torch.Tensor, steps: int = 3000, batch: int = 8) -> None:
    """On the mean absolute error of one step. `runs` is `(trajectory, time, channel, x, y)`."""
    optimiser = torch.optim.AdamW(module.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 5e-3, steps, pct_start=0.05)
    for step in range(1, steps + 1):
        run, start = torch.randint(len(runs), (batch, 1)), torch.randint(runs.shape[1] - HISTORY, (batch, 1))
        window = runs[run, start + torch.arange(HISTORY + 1)]
        loss = (window[:, -2] + module(window[:, :-1].flatten(1, 2)) - window[:, -1]).abs().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
        if step % 500 == 0:
            print(f"step {step}: loss {loss.item():.4f}", flush=True)


if __name__ == "__main__":
    import jaxretro

    name, path, out = sys.argv[1:]
    data = jaxretro.open_data(path, split="train")
    binding = jaxretro.standardising_binding(data)
    torch.manual_seed(0)
    module = {"FNO": FNO, "UNet": UNet}[name]()
    train(module, torch.tensor(np.stack([binding.normalise(each.fields) for each in data])).movedim(-1, 2))
    torch.save(module.state_dict(), out)
