"""The imported models' workloads in jaxretro."""

import jax

import jaxretro
from jaxretro.backbones.imported.simulator import Conditions
from jaxretro.converters import from_torch
from jaxretro.core.observation import Observation
from jaxretro.training.objectives import WindowLoss
from jaxretro.training.windows import Batch
from workloads import Job, Work, in_jax, shared
from workloads import imported as w
from workloads.imported.models import module


def step(job: Job) -> Work:
    batch = Batch(Observation(w.windows(job.sizes), Conditions(None, None)))
    return in_jax.training(simulator(job), WindowLoss("crps", job.sizes.step_members), batch)


def rollout(job: Job) -> Work:
    sim, history = simulator(job), in_jax.trajectory(shared.history(job))
    return in_jax.counted(
        lambda: jaxretro.rollout(sim, history, job.sizes.rollout_frames, members=job.workload.members)
    )


def simulator(job: Job) -> jaxretro.Simulator:
    data, binding = [in_jax.trajectory(shared.history(job))], jaxretro.Binding(channels=in_jax.channels())
    sim = from_torch(module(job), data, job.sizes.history, binding=binding)
    return in_jax.silenced(jaxretro.retrofit(sim, key=jax.random.key(0))).with_precision(job.variant)


fno_step = unet_step = convnext_step = step
fno_rollout = unet_rollout = convnext_rollout = rollout
