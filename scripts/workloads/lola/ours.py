"""Lola's workloads in jaxretro."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxretro
from jaxretro.backbones import blank
from jaxretro.backbones.lola import AutoencoderConfig, LabelConfig, Lola, LolaConfig, TransformerConfig
from jaxretro.binding import Binding, Channel
from jaxretro.converters.lola_keys import autoencoder_rows, emulator_rows
from jaxretro.data.batches import Windows, batches
from jaxretro.data.writer import write_well_file
from jaxretro.noise import NoiseConfig
from jaxretro.training.objectives import score
from jaxretro.trajectory import Boundary
from workloads import BOUNDARIES, FIELDS, NOISE, Job, Run, in_jax, normal
from workloads import lola as w


def step(job: Job) -> Run:
    def loss(sim: Any, batch: tuple[jax.Array, ...], keys: jax.Array) -> jax.Array:
        return score("crps", sim.fill_in(*batch, dropout_keys=keys))

    return in_jax.training(_lola(job, "transformer"), loss, w.training_batch(job.sizes))


def rollout(job: Job) -> Run:
    sim, sizes = _lola(job, "transformer", "autoencoder"), job.sizes
    history = _trajectory(sim, normal("frame", 1, *sizes.grid, len(FIELDS)))
    noise = normal("noise", sizes.rollout_frames // 4, sizes.rollout_members, NOISE)
    return lambda: jaxretro.rollout(sim, history, sizes.rollout_frames, noise=noise)


def window(job: Job) -> Run:
    sim = _lola(job, "transformer")
    history = _trajectory(sim, normal("latent", 1, *job.sizes.latent_grid, w.LATENT))
    return lambda: jaxretro.rollout(sim, history, 4, noise=normal("noise", 1, 4, NOISE))


def decoder(job: Job) -> Run:
    autoencoder, latent = _lola(job, "autoencoder").autoencoder, normal("latent", 1, *job.sizes.latent_grid, w.LATENT)
    decode = jax.jit(lambda autoencoder, latent: autoencoder.decode(latent))
    return lambda: decode(autoencoder, latent)


def crps(job: Job) -> Run:
    grid = (job.sizes.crps_side,) * 2
    forecast, truth = jnp.asarray(normal("forecast", w.CRPS_MEMBERS, *grid)), jnp.asarray(normal("truth", *grid))
    value_and_grad = jax.jit(jax.value_and_grad(lambda *arrays: jaxretro.fair_crps(*arrays).mean()))
    return lambda: in_jax.wait(value_and_grad(forecast, truth))[0]


def loader(job: Job) -> Run:
    config = LolaConfig(transformer=TransformerConfig(patch=(1, 1, 1)), window=w.LOADER_FRAMES)
    windows = Windows(_blank(config, FIELDS), jaxretro.open_well(job.scratch / "data"))
    stream = iter(batches(windows, w.LOADER_BATCH, seed=0, steps=range(10**6)))

    def run() -> None:
        for _ in itertools.islice(stream, job.sizes.loader_batches):
            pass

    return run


def write_loader_data(job: Job) -> None:
    shape = (4, 40, *job.sizes.grid)
    write_well_file(
        job.scratch / "data" / "flow.hdf5",
        "flow",
        {"buoyancy": normal("b", *shape), "pressure": normal("p", *shape), "velocity": normal("v", *shape, 2)},
        time=np.arange(shape[1]),
        coordinates={axis: np.arange(size) for axis, size in zip("xy", job.sizes.grid, strict=True)},
        boundaries=((Boundary.PERIODIC,) * 2, (Boundary.WALL,) * 2),
        scalars=w.SCALARS,
    )


def _config(sizes: w.Sizes, autoencoder: bool) -> LolaConfig:
    depth = len(sizes.levels)
    levels = {"widths": sizes.levels, "blocks": (sizes.level_blocks,) * depth, "heads": (0,) * depth}
    return LolaConfig(
        transformer=TransformerConfig(
            patch=(1, 1, 1), width=sizes.width, blocks=sizes.blocks, embedding=sizes.embedding
        ),
        autoencoder=AutoencoderConfig(latent_channels=w.LATENT, **levels) if autoencoder else None,
        label=LabelConfig(scalars=tuple(w.SCALARS)),
    )


def _blank(config: LolaConfig, names: tuple[str, ...]) -> Lola:
    binding = Binding(channels=tuple(Channel(name=name) for name in names))
    return blank(Lola, config, binding, NoiseConfig())


def _lola(job: Job, *parts: str) -> Lola:
    """A retrofitted Lola with weights in these parts. Without the autoencoder, its fields are the latents."""
    config = _config(job.sizes, "autoencoder" in parts)
    sim = _blank(config, FIELDS if config.autoencoder else tuple(map(str, range(w.LATENT))))
    rows = [*emulator_rows(config, NoiseConfig())] if "transformer" in parts else []
    return in_jax.filled(job, sim, rows + ([*autoencoder_rows(config.autoencoder)] if config.autoencoder else []))


def _trajectory(sim: Lola, frames: np.ndarray) -> jaxretro.Trajectory:
    return jaxretro.Trajectory(frames, names=sim.names, boundaries=BOUNDARIES, scalars=w.SCALARS)
