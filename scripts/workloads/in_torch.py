"""What upstream's side of every family shares.

Variants: `shipped` is eager float32 with TF32 products, as its scripts run; `compiled` adds `torch.compile`, bfloat16
autocast and fused AdamW.
"""

from collections.abc import Callable
from pathlib import Path

import h5py
import numpy as np
import torch

import workloads as w
from workloads import Job, Work

#: From given frames to `(member, frame, x, y, channel)`.
Forecaster = Callable[[torch.Tensor], torch.Tensor]

torch.set_float32_matmul_precision("high" if torch.cuda.is_available() else "highest")
# Blocks of many shapes share their code, and past this limit would silently run eagerly.
torch._dynamo.config.recompile_limit = 64


def wait(result: object) -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def to_numpy(result: torch.Tensor) -> np.ndarray:
    return result.detach().float().cpu().numpy()


def peak_gpu_bytes() -> int:
    return torch.cuda.max_memory_allocated()


def filled(job: Job, model: torch.nn.Module) -> torch.nn.Module:
    state = {key: tensor(job, w.weight(key, tuple(like.shape))) for key, like in model.state_dict().items()}
    model.load_state_dict(state, assign=True)
    return model.eval()


def compiled(job: Job, model: torch.nn.Module) -> torch.nn.Module:
    if job.variant == "compiled":
        model.compile(dynamic=False)
    return model


def autocast(job: Job) -> torch.autocast:
    return torch.autocast(device(job).type, torch.bfloat16, enabled=job.variant == "compiled")


def device(job: Job) -> torch.device:
    return torch.device("cuda" if job.gpu else "cpu")


def tensor(job: Job, array: np.ndarray) -> torch.Tensor:
    return torch.as_tensor(array, device=device(job))


def read_trajectory(job: Job, path: Path) -> torch.Tensor:
    """A file's first, as `(time, x, y, channel)`. Plain h5py is quicker than upstream's own datasets."""
    with h5py.File(path) as file:
        scalars = [file["t0_fields"][name][0][..., None] for name in w.FIELDS[:2]]
        return tensor(job, np.concatenate([*scalars, file["t1_fields/velocity"][0]], axis=-1))


def inference(job: Job, run: Callable[[], torch.Tensor | None]) -> Work:
    return Work(torch.no_grad()(autocast(job)(run)))


def training(job: Job, model: torch.nn.Module, loss: Callable[[], torch.Tensor]) -> Work:
    optimizer = torch.optim.AdamW(model.train().parameters(), 1e-5, fused=job.variant == "compiled" or None)

    def run() -> torch.Tensor:
        value = loss()
        value.backward()
        if torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
            optimizer.step()
        optimizer.zero_grad()
        return value

    return Work(run)


def fair_crps(forecast: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
    """The paper's equation by pairs, for code that has none. Members are on axis 1."""
    members = forecast.shape[1]
    pairs = (forecast[:, :, None] - forecast[:, None]).abs().mean() * members / (members - 1)
    return (forecast - truth[:, None]).abs().mean() - pairs / 2
