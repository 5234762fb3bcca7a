"""The same modules' workloads in PyTorch."""

import torch

from workloads import Job, Work, in_torch, shared
from workloads import imported as w
from workloads.imported.models import module


def step(job: Job) -> Work:
    model, members = _model(job), job.sizes.step_members
    windows = in_torch.tensor(job, w.windows(job.sizes)).movedim(-1, 2).contiguous()

    def loss() -> torch.Tensor:
        forecast = _apply(job, model, windows[:, :-1].repeat_interleave(members, dim=0))
        return in_torch.fair_crps(forecast.unflatten(0, (-1, members)), windows[:, -1])

    return in_torch.training(job, model, loss)


def rollout(job: Job) -> Work:
    model, history = _model(job).eval(), in_torch.tensor(job, shared.history(job)).movedim(-1, 1)

    def run() -> torch.Tensor:
        frames = [frame.expand(job.workload.members, -1, -1, -1) for frame in history]
        for _ in range(job.sizes.rollout_frames):
            frames.append(_apply(job, model, torch.stack(frames[-len(history) :], dim=1)))
        return torch.stack(frames[len(history) :], dim=1).movedim(2, -1)

    return in_torch.inference(job, run)


def _model(job: Job) -> torch.nn.Module:
    return in_torch.compiled(job, module(job).to(in_torch.device(job)))


def _apply(job: Job, model: torch.nn.Module, frames: torch.Tensor) -> torch.Tensor:
    with in_torch.autocast(job):
        return model(frames.flatten(1, 2)).float()


fno_step = unet_step = convnext_step = step
fno_rollout = unet_rollout = convnext_rollout = rollout
