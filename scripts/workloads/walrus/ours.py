"""Walrus's workloads in jaxretro."""

import jax
import numpy as np

import jaxretro
from jaxretro.backbones import blank
from jaxretro.backbones.walrus import Walrus, WalrusConfig
from jaxretro.converters.walrus_keys import walrus_rows
from jaxretro.noise import NoiseConfig
from jaxretro.training.objectives import WindowLoss
from jaxretro.training.optimizer import groups_for_data
from workloads import BOUNDARIES, FIELDS, Job, Run, in_jax
from workloads import walrus as w


def step(job: Job) -> Run:
    return _step(job, job.sizes.blocks, job.sizes.step_batch, job.sizes.step_members)


def half_step(job: Job) -> Run:
    return _step(job, job.sizes.half_blocks, batch=1, members=2)


def rollout(job: Job) -> Run:
    sizes, history = job.sizes, _trajectory(w.windows(job.sizes, 1)[0, :-1])
    sim, frames = _walrus(job, sizes.blocks), sizes.rollout_frames
    rolls = {"pixel_rolls": np.tile(w.PIXEL_ROLLS, (frames, 1)), "token_rolls": w.token_rolls(frames, sizes.blocks)}
    return lambda: jaxretro.rollout(sim, history, frames, members=sizes.rollout_members, noise=rolls)


def _step(job: Job, blocks: int, batch: int, members: int) -> Run:
    windows = [_trajectory(window) for window in w.windows(job.sizes, batch)]
    sim = _walrus(job, blocks).bind(windows[0])
    stacked = jax.tree.map(lambda *arrays: np.stack(arrays), *(sim.observe(each, len(each)) for each in windows))
    return in_jax.training(sim, WindowLoss("crps", members), stacked, groups_for_data(sim, sim, windows[0]))


def _walrus(job: Job, blocks: int) -> Walrus:
    sizes = job.sizes
    config = WalrusConfig(fields=w.FIELD_MAP, width=sizes.width, heads=sizes.heads, inner=sizes.inner, blocks=blocks)
    sim = blank(Walrus, config, jaxretro.Binding(), NoiseConfig())
    return in_jax.silenced(in_jax.filled(job, sim, walrus_rows(config, NoiseConfig())))


def _trajectory(frames: np.ndarray) -> jaxretro.Trajectory:
    return jaxretro.Trajectory(frames, names=FIELDS, boundaries=BOUNDARIES)
