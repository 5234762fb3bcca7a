"""Poseidon's workloads in its PyTorch code, which must be importable as `scOT`, and needs `transformers` 4."""

import torch
from scOT.model import ScOT, ScOTConfig

from workloads import Job, Work, in_torch
from workloads import poseidon as w


def forward(job: Job) -> Work:
    model, states = _poseidon(job), _windows(job, w.PLAIN_BATCH)[0]
    return in_torch.inference(job, lambda: _apply(job, model, states).movedim(1, -1))


def step(job: Job) -> Work:
    model, (states, following), members = _poseidon(job), _windows(job, job.sizes.step_batch), job.sizes.step_members

    def loss() -> torch.Tensor:
        forecast = _apply(job, model, states.repeat_interleave(members, dim=0))
        return in_torch.fair_crps(forecast.unflatten(0, (-1, members)), following)

    return in_torch.training(job, model, loss)


def plain_step(job: Job) -> Work:
    model, (states, following) = _poseidon(job), _windows(job, w.PLAIN_BATCH)
    return in_torch.training(job, model, lambda: (_apply(job, model, states) - following).abs().mean())


def forecaster(job: Job) -> in_torch.Forecaster:
    model = _poseidon(job)

    def forecast(history: torch.Tensor) -> torch.Tensor:
        frames = [history.movedim(-1, 1).repeat_interleave(job.workload.members, dim=0).contiguous()]
        for _ in range(job.sizes.rollout_frames):
            frames.append(_apply(job, model, frames[-1]))
        return torch.stack(frames[1:], dim=1).movedim(2, -1)

    return forecast


def _apply(job: Job, model: ScOT, states: torch.Tensor) -> torch.Tensor:
    with in_torch.autocast(job):
        return model(states, torch.full((len(states),), w.LEAD_TIME, device=states.device)).output.float()


def _windows(job: Job, batch: int) -> torch.Tensor:
    return in_torch.tensor(job, w.windows(job.sizes, batch)).permute(1, 0, 4, 2, 3).contiguous()


def _poseidon(job: Job) -> ScOT:
    with in_torch.device(job):
        model = in_torch.filled(job, ScOT(ScOTConfig(**w.original_config(job.sizes))))
    if job.variant == "compiled":
        with torch.no_grad():  # fills the blocks' caches of masks, or each would be compiled with and without
            _apply(job, model, _windows(job, 1)[0])
    # Block by block: the whole model takes longer to compile than the benchmark may run.
    for stage in (*model.encoder.layers, *model.decoder.layers):
        for block in stage.blocks:
            in_torch.compiled(job, block)
    for block in (block for skip in model.residual_blocks for block in skip.children()):
        in_torch.compiled(job, block)
    return model
