"""Poseidon's workloads in jaxretro."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp

import jaxretro
from jaxretro.backbones.poseidon import Poseidon, PoseidonConfig
from jaxretro.converters.poseidon import CONFIG
from jaxretro.converters.poseidon_config import scot_settings
from jaxretro.converters.poseidon_keys import poseidon_rows
from jaxretro.core.observation import Observation
from jaxretro.layers.building import blank
from jaxretro.training.objectives import WindowLoss
from jaxretro.training.windows import Batch
from workloads import Job, Work, in_jax
from workloads import poseidon as w


def forward(job: Job) -> Work:
    network, states = _deterministic(job).network, w.windows(job.sizes, w.PLAIN_BATCH)[:, 0]
    apply = jax.jit(lambda network, states: network(states, network.tables(jnp.array([w.LEAD_TIME]))))
    return in_jax.counted(lambda: apply(network, states))


def step(job: Job) -> Work:
    batch = Batch(Observation(w.windows(job.sizes, job.sizes.step_batch), None))
    return in_jax.training(simulator(job), WindowLoss("crps", job.sizes.step_members), batch)


def plain_step(job: Job) -> Work:
    batch = Batch(Observation(w.windows(job.sizes, w.PLAIN_BATCH), None))
    return in_jax.training(_deterministic(job), WindowLoss("mae", 1), batch)


def simulator(job: Job) -> Poseidon:
    return in_jax.silenced(jaxretro.retrofit(_deterministic(job), key=jax.random.key(0)))


def draws(job: Job) -> None:
    """With silent heads, no draw changes the result."""


def write_original(job: Job, folder: Path) -> None:
    sim = _deterministic(job)
    in_jax.write_state_dict(folder / "pytorch_model.bin", sim, poseidon_rows(sim.config))
    (folder / CONFIG).write_text(json.dumps(w.original_config(job.sizes)))


def _deterministic(job: Job) -> Poseidon:
    """Bound to the fields with unit scales, so that it computes what the raw network does."""
    config = PoseidonConfig(**scot_settings(w.original_config(job.sizes)), lead_time=w.LEAD_TIME, output="state")
    binding = jaxretro.Binding(channels=in_jax.channels(), grid=job.sizes.grid)
    return in_jax.filled(job, blank(Poseidon, config, binding, None), poseidon_rows(config))
