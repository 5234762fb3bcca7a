"""The shared workloads in jaxretro."""

import itertools
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxretro
from jaxretro.backbones.lola import Lola, LolaConfig, TransformerConfig
from jaxretro.converters import convert as converted
from jaxretro.core.weights import describe_parameters
from jaxretro.layers.building import blank
from jaxretro.training.batches import batches
from jaxretro.training.windows import TrainingWindows
from workloads import Job, Work, family_module, in_jax
from workloads import shared as w


def product(job: Job) -> Work:
    left, right = jnp.asarray(w.factors(job), jnp.bfloat16 if job.variant == "mixed" else jnp.float32)
    # On a CPU only a float32 result reaches the fast bfloat16 kernel.
    multiply = jax.jit(partial(jnp.matmul, preferred_element_type=None if job.gpu else jnp.float32))
    return in_jax.counted(lambda: multiply(left, right))


def rollout(job: Job) -> Work:
    return _rollout(job, family_module(job.family, "ours").simulator(job))


def evaluation(job: Job) -> Work:
    sim = family_module(job.family, "ours").simulator(job)
    data, climate = (jaxretro.open_well(job.scratch / "dataset", split) for split in ("test", "train"))

    def run() -> np.ndarray:
        scores = jaxretro.evaluate({"ours": sim}, data[:1], climate=climate, members=job.workload.members).scores
        return scores["crps"].sel(model="ours").mean().to_numpy()

    return Work(run, _rollout(job, sim).flops)


def convert(job: Job) -> Work:
    return Work(lambda: jaxretro.save(converted(job.scratch / "original"), job.scratch / "converted", overwrite=True))


def save(job: Job) -> Work:
    sim = jaxretro.load(job.scratch / "checkpoint")
    run = partial(jaxretro.save, sim, job.scratch / "saved", overwrite=True)
    return Work(run, remark=lambda: f"the parameters are {describe_parameters(sim)}")


def load(job: Job) -> Work:
    def run() -> None:
        in_jax.wait(jaxretro.load(job.scratch / "checkpoint"))

    return Work(run)


def loader(job: Job) -> Work:
    return _loader(job, jaxretro.open_data(job.scratch / "long_trajectories"))


def layout_loader(job: Job) -> Work:
    return _loader(job, jaxretro.open_data(job.scratch / job.workload.files[0], "train"))


def _loader(job: Job, data: Sequence[jaxretro.Trajectory]) -> Work:
    config = LolaConfig(transformer=TransformerConfig(patch=(1, 1, 1)), window=w.LOADER_FRAMES)
    binding = jaxretro.Binding(channels=tuple(jaxretro.Channel(name=name) for name in data[0].names))
    windows = TrainingWindows(blank(Lola, config, binding, None), data)
    stream = iter(batches(windows, w.LOADER_BATCH, seed=0, steps=range(10**6)))

    def run() -> None:
        for _ in itertools.islice(stream, job.sizes.loader_batches):
            pass

    return Work(run)


def crps(job: Job) -> Work:
    forecast, truth = map(jnp.asarray, w.crps_inputs(job))
    value_and_grad = jax.jit(jax.value_and_grad(lambda *arrays: jaxretro.fair_crps(*arrays).mean()))

    def memory() -> str:
        usage = value_and_grad.lower(forecast, truth).compile().memory_analysis()
        total = usage.argument_size_in_bytes + usage.output_size_in_bytes + usage.temp_size_in_bytes
        return f"by XLA's count it takes {total / usage.argument_size_in_bytes:.2g} times its input's bytes"

    return Work(lambda: in_jax.wait(value_and_grad(forecast, truth))[0], remark=memory)


def _rollout(job: Job, sim: jaxretro.Simulator) -> Work:
    history, noise = in_jax.trajectory(w.history(job)), family_module(job.family, "ours").draws(job)
    return in_jax.counted(
        lambda: jaxretro.rollout(sim, history, job.sizes.rollout_frames, members=job.workload.members, noise=noise)
    )
