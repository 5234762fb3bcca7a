"""Lola's workloads in jaxretro."""

import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
import yaml

import jaxretro
from jaxretro.backbones.lola import AutoencoderConfig, LabelConfig, Lola, LolaConfig, TransformerConfig
from jaxretro.converters.lola_keys import autoencoder_rows, emulator_rows
from jaxretro.core.noise import NoiseConfig
from jaxretro.layers.building import blank
from jaxretro.training.latents import LatentCache
from jaxretro.training.objectives import score
from workloads import FIELDS, SCALARS, Job, Work, in_jax, normal
from workloads import lola as w


def step(job: Job) -> Work:
    def loss(sim: Any, batch: tuple[jax.Array, ...], keys: jax.Array) -> jax.Array:
        return score("crps", sim.fill_in(*batch, dropout_keys=keys))

    return in_jax.training(_lola(job, "transformer"), loss, w.training_batch(job.sizes))


def window(job: Job) -> Work:
    sim = _lola(job, "transformer")
    history = in_jax.trajectory(normal("latent", 1, *job.sizes.latent_grid, w.LATENT), sim.names)
    return in_jax.counted(lambda: jaxretro.rollout(sim, history, 4, noise=w.rollout_noise(members=4, frames=4)))


def decoder(job: Job) -> Work:
    autoencoder, latent = _lola(job, "autoencoder").autoencoder, normal("latent", 1, *job.sizes.latent_grid, w.LATENT)
    decode = jax.jit(lambda autoencoder, latent: autoencoder.decode(latent))
    return in_jax.counted(lambda: decode(autoencoder, latent))


def latents(job: Job) -> Work:
    sim, data = _lola(job, "autoencoder"), jaxretro.open_well(job.scratch / "dataset", "train")[:1]

    def run() -> None:
        LatentCache(Path(tempfile.mkdtemp(dir=job.scratch)), sim).fill(data)

    return Work(run, lambda: in_jax.flops(sim.autoencoder.encode, data[0].fields))


def simulator(job: Job) -> Lola:
    return _lola(job, "transformer", "autoencoder")


def draws(job: Job) -> np.ndarray:
    return w.rollout_noise(job.workload.members, job.sizes.rollout_frames)


def write_original(job: Job, folder: Path) -> None:
    sim = simulator(job)
    in_jax.write_state_dict(folder / "state.pth", sim, emulator_rows(sim.config, NoiseConfig()))
    in_jax.write_state_dict(folder / "autoencoder" / "state.pth", sim, autoencoder_rows(sim.config.autoencoder))
    run = {
        "surrogate": w.original_surrogate(job.sizes),
        "dataset": {"fields": list(FIELDS), "stats": {"mean": [0] * len(FIELDS), "std": [1] * len(FIELDS)}},
        "trajectory": {"length": w.WINDOW, "stride": 1},
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(run))
    (folder / "autoencoder" / "config.yaml").write_text(yaml.safe_dump({"ae": w.original_autoencoder(job.sizes)}))


def _config(sizes: w.Sizes, autoencoder: bool) -> LolaConfig:
    depth = len(sizes.levels)
    levels = {"widths": sizes.levels, "blocks": (sizes.level_blocks,) * depth, "heads": (0,) * depth}
    return LolaConfig(
        transformer=TransformerConfig(
            patch=(1, 1, 1), width=sizes.width, blocks=sizes.blocks, embedding=sizes.embedding
        ),
        autoencoder=AutoencoderConfig(latent_channels=w.LATENT, **levels) if autoencoder else None,
        label=LabelConfig(scalars=tuple(SCALARS)),
    )


def _lola(job: Job, *parts: str) -> Lola:
    """A retrofitted Lola with weights in these parts. Without the autoencoder, its fields are the latents."""
    config = _config(job.sizes, "autoencoder" in parts)
    channels = in_jax.channels(FIELDS if config.autoencoder else tuple(map(str, range(w.LATENT))))
    sim = blank(Lola, config, jaxretro.Binding(channels=channels), NoiseConfig())
    rows = [*emulator_rows(config, NoiseConfig())] if "transformer" in parts else []
    return in_jax.filled(job, sim, rows + ([*autoencoder_rows(config.autoencoder)] if config.autoencoder else []))
