"""Poseidon's workloads in jaxretro."""

import jax
import jax.numpy as jnp

import jaxretro
from jaxretro.backbones import blank
from jaxretro.backbones.poseidon import Poseidon, PoseidonConfig
from jaxretro.backbones.poseidon.simulator import raw_binding
from jaxretro.converters.poseidon_keys import poseidon_rows
from jaxretro.simulator import Observation
from jaxretro.training.objectives import WindowLoss
from workloads import Job, Run, in_jax
from workloads import poseidon as w


def forward(job: Job) -> Run:
    network, states = _poseidon(job, members=1).network, w.windows(job.sizes, w.FORWARD_BATCH)[:, 0]
    apply = jax.jit(lambda network, states: network(states, network.tables(jnp.array([w.LEAD_TIME]))))
    return lambda: apply(network, states)


def step(job: Job) -> Run:
    members, batch = job.sizes.step_members, Observation(w.windows(job.sizes, job.sizes.step_batch), None)
    return in_jax.training(_poseidon(job, members), WindowLoss("crps" if members > 1 else "mae", members), batch)


def rollout(job: Job) -> Run:
    sizes, history = job.sizes, jaxretro.Trajectory(w.windows(job.sizes, 1)[0, :1])
    sim = _poseidon(job, sizes.rollout_members)
    return lambda: jaxretro.rollout(sim, history, sizes.rollout_frames, members=sizes.rollout_members)


def _poseidon(job: Job, members: int) -> Poseidon:
    sizes, levels = job.sizes, len(job.sizes.depths)
    config = PoseidonConfig(
        **{"size": sizes.size, "width": sizes.width, "window": sizes.window, "lead_time": w.LEAD_TIME},
        **{"depths": sizes.depths, "heads": w.HEADS[:levels], "skips": w.SKIPS[-levels:]},
    )
    sim = in_jax.filled(job, blank(Poseidon, config, raw_binding(config), None), poseidon_rows(config))
    return sim if members == 1 else in_jax.silenced(jaxretro.retrofit(sim, key=jax.random.key(0)))
