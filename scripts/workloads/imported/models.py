"""The three architectures, as researchers write them in PyTorch."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional

from workloads import FIELDS, Job


class Spectral(nn.Module):
    def __init__(self, width: int, modes: int) -> None:
        super().__init__()
        self.half_modes = modes // 2
        self.weight = nn.Parameter(torch.randn(2, width, width, modes // 2, modes // 2 + 1, dtype=torch.cfloat) / width)
        self.skip = nn.Conv2d(width, width, 1)
        self.mlp = nn.Sequential(nn.Conv2d(width, width // 2, 1), nn.GELU(), nn.Conv2d(width // 2, width, 1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        spectrum, kept = torch.fft.rfft2(x.float()), self.half_modes
        mixed = torch.zeros_like(spectrum)
        for rows, weight in zip((slice(kept), slice(-kept, None)), self.weight, strict=True):
            mixed[..., rows, : kept + 1] = torch.einsum("bixy,ioxy->boxy", spectrum[..., rows, : kept + 1], weight)
        return x + self.mlp(functional.gelu(torch.fft.irfft2(mixed, x.shape[2:]) + self.skip(x)))


def double_convolution(inputs: int, width: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(inputs, width, 3, padding=1, bias=False), nn.GroupNorm(1, width), nn.GELU()),
        *(nn.Conv2d(width, width, 3, padding=1, bias=False), nn.GroupNorm(1, width), nn.GELU()),
    )


class ConvNext(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.project = nn.Conv2d(inputs, width, 1)
        self.depthwise = nn.Conv2d(width, width, 7, padding=3, groups=width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.project(x)
        return x + self.mlp(self.depthwise(x).movedim(1, -1)).movedim(-1, 1)


class UNet(nn.Module):
    def __init__(self, block: Callable[[int, int], nn.Module], inputs: int, width: int, depth: int) -> None:
        super().__init__()
        widths = [width * 2**level for level in range(depth + 1)]
        self.down = nn.ModuleList(block(*pair) for pair in pairwise([inputs, *widths]))
        self.widen = nn.ModuleList(nn.ConvTranspose2d(2 * each, each, 2, 2) for each in widths[-2::-1])
        self.up = nn.ModuleList(block(2 * each, each) for each in widths[-2::-1])
        self.output = nn.Conv2d(width, len(FIELDS), 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = []
        for block in self.down:
            skips.append(block(functional.max_pool2d(skips[-1], 2) if skips else x))
        x = skips.pop()
        for widen, block in zip(self.widen, self.up, strict=True):
            x = block(torch.cat([widen(x), skips.pop()], dim=1))
        return self.output(x)


def module(job: Job) -> nn.Module:
    """With the same weights on both sides."""
    torch.manual_seed(0)
    sizes, inputs = job.sizes, job.sizes.history * len(FIELDS)
    fno, unet, convnext = sizes.widths
    match job.workload.name.partition("_")[0]:
        case "fno":
            layers = (Spectral(fno, sizes.modes) for _ in range(sizes.depth))
            return nn.Sequential(nn.Conv2d(inputs, fno, 1), *layers, nn.Conv2d(fno, len(FIELDS), 1))
        case "unet":
            return UNet(double_convolution, inputs, unet, sizes.depth)
        case _:
            return UNet(ConvNext, inputs, convnext, sizes.depth)
