"""Poseidon's workloads in its PyTorch code, which must be importable as `scOT`, and needs `transformers` 4."""

import torch
from scOT.model import ScOT, ScOTConfig

from workloads import FIELDS, Job, Run, in_torch
from workloads import poseidon as w


def forward(job: Job) -> Run:
    model, states = _poseidon(job), _windows(job, w.FORWARD_BATCH)[0]
    return torch.no_grad()(lambda: _apply(job, model, states).movedim(1, -1))


def step(job: Job) -> Run:
    model, (states, following), members = _poseidon(job), _windows(job, job.sizes.step_batch), job.sizes.step_members

    def loss() -> torch.Tensor:
        forecast = _apply(job, model, states.repeat_interleave(members, dim=0))
        if members == 1:
            return (forecast - following).abs().mean()
        return in_torch.fair_crps(forecast.unflatten(0, (-1, members)), following)

    return in_torch.training(job, model, loss)


def rollout(job: Job) -> Run:
    model, start = _poseidon(job), _windows(job, 1)[0]

    @torch.no_grad()
    def run() -> torch.Tensor:
        frames = [start.repeat_interleave(job.sizes.rollout_members, dim=0)]
        for _ in range(job.sizes.rollout_frames):
            frames.append(_apply(job, model, frames[-1]))
        return torch.stack(frames[1:], dim=1).movedim(2, -1)

    return run


def _apply(job: Job, model: ScOT, states: torch.Tensor) -> torch.Tensor:
    with in_torch.autocast(job):
        return model(states, torch.full((len(states),), w.LEAD_TIME, device=states.device)).output.float()


def _windows(job: Job, batch: int) -> torch.Tensor:
    return in_torch.tensor(job, w.windows(job.sizes, batch)).permute(1, 0, 4, 2, 3).contiguous()


def _poseidon(job: Job) -> ScOT:
    sizes, levels = job.sizes, len(job.sizes.depths)
    config = ScOTConfig(
        **{"image_size": sizes.size, "embed_dim": sizes.width, "window_size": sizes.window, "drop_path_rate": 0.0},
        **{"depths": sizes.depths, "num_heads": w.HEADS[:levels], "skip_connections": w.SKIPS[-levels:]},
        **{"num_channels": len(FIELDS), "num_out_channels": len(FIELDS), "use_conditioning": True},
    )
    with in_torch.device(job):
        model = in_torch.filled(job, ScOT(config))
    # Block by block: the whole model takes longer to compile than the benchmark may run.
    for stage in (*model.encoder.layers, *model.decoder.layers):
        for block in stage.blocks:
            in_torch.compiled(job, block)
    for block in (block for skip in model.residual_blocks for block in skip.children()):
        in_torch.compiled(job, block)
    return model
