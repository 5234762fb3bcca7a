"""Walrus's workloads in its released PyTorch code, which must be importable as `walrus`.

As shipped it recomputes every second block in training. Compiled, it recomputes none, and the blocks, encoder and
decoder are compiled one by one, since jitter's Python integers would otherwise recompile the model at every call.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from walrus.models.decoders.vstride_decoder import AdaptiveDVstrideDecoder
from walrus.models.encoders.vstride_encoder import SpaceBagAdaptiveDVstrideEncoder
from walrus.models.isotropic_model import IsotropicModel
from walrus.models.spatial_blocks.full_attention import FullAttention
from walrus.models.spatiotemporal_blocks.space_time_split import SpaceTimeSplitBlock
from walrus.models.temporal_blocks.axial_time_attention import AxialTimeAttention

from workloads import BOUNDARIES, FIELDS, Job, Work, in_torch
from workloads import walrus as w


@dataclass
class Metadata:
    dataset_name: str = "benchmark"
    n_spatial_dims: int = 3


def step(job: Job) -> Work:
    return _step(job, job.sizes.blocks, job.sizes.step_batch, job.sizes.step_members)


def half_step(job: Job) -> Work:
    return _step(job, job.sizes.half_blocks, batch=1, members=2)


def forecaster(job: Job) -> in_torch.Forecaster:
    model = _walrus(job, job.sizes.blocks)

    def forecast(given: torch.Tensor) -> torch.Tensor:
        np.random.seed(0)
        history, frames = _in_its_layout(given[None]).repeat_interleave(job.workload.members, dim=1), []
        for _ in range(job.sizes.rollout_frames):
            frames.append(history[-1:] + _rms(history.diff(dim=0)) * _forward(job, model, history)[-1:])
            history = torch.cat([history[1:], frames[-1]])
        return torch.cat(frames)[:, :, : len(FIELDS), ..., 0].permute(1, 0, 3, 4, 2)

    return forecast


def _step(job: Job, blocks: int, batch: int, members: int) -> Work:
    model, frames = _walrus(job, blocks), _in_its_layout(in_torch.tensor(job, w.windows(job.sizes, batch)))

    def loss() -> torch.Tensor:
        history = frames[:-1]
        target = (frames.diff(dim=0) / _rms(history.diff(dim=0)))[1:]
        forecast = _forward(job, model, history.repeat_interleave(members, dim=1))[1:]
        return 100 * in_torch.fair_crps(forecast.flatten(0, 1).unflatten(0, (-1, members)), target.flatten(0, 1))

    return in_torch.training(job, model, loss)


def _forward(job: Job, model: IsotropicModel, history: torch.Tensor) -> torch.Tensor:
    rows = torch.tensor(list(w.FIELD_MAP.values()), device=history.device)
    with in_torch.autocast(job):
        outputs = model(history / _rms(history), rows, [[*map(list, BOUNDARIES), [2, 2]]], Metadata())
    return outputs.float() * (rows != w.FIELD_MAP["velocity_z"])[:, None, None, None]


def _rms(frames: torch.Tensor) -> torch.Tensor:
    return frames.square().mean((0, 3, 4, 5), keepdim=True).sqrt().clamp(min=1e-5)


def _in_its_layout(windows: torch.Tensor) -> torch.Tensor:
    """`(time, batch, channel, x, y, 1)`, with the zero velocity along the third axis."""
    return torch.nn.functional.pad(windows, (0, 1)).permute(1, 0, 4, 2, 3)[..., None].contiguous()


def _walrus(job: Job, blocks: int) -> IsotropicModel:
    sizes, convolutions = job.sizes, {"base_kernel_size3d": ((8, 4),) * 3, "activation": torch.nn.SiLU}
    with in_torch.device(job):
        model = IsotropicModel(
            partial(SpaceBagAdaptiveDVstrideEncoder, kernel_scales_seq=(), **convolutions),
            partial(AdaptiveDVstrideDecoder, **convolutions),
            partial(
                SpaceTimeSplitBlock,
                partial(FullAttention, num_heads=sizes.heads),
                partial(AxialTimeAttention, num_heads=sizes.heads),
                torch.nn.Identity,
            ),
            **{"hidden_dim": sizes.width, "intermediate_dim": sizes.inner, "processor_blocks": blocks, "groups": 1},
            **{"n_states": w.ROWS, "drop_path": 0.05, "input_field_drop": 0.0, "causal_in_time": True},
            use_periodic_fixed_jitter=True,
            gradient_checkpointing_freq=2 if job.variant == "shipped" else 0,
        )
    model = in_torch.filled(job, model)
    # Its own hook for tests, so that both sides make the same shifts.
    model.patch_jitterer.forward = partial(model.patch_jitterer.forward, jitter_override={"rolls": [w.PIXEL_ROLLS]})
    for module in (*model.blocks, model.embed["2"], model.debed["2"]):
        in_torch.compiled(job, module)
    return model
