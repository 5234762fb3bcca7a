"""Walrus's workloads in jaxretro."""

from pathlib import Path

import jax
import numpy as np
import yaml

import jaxretro
from jaxretro.backbones.walrus import Walrus, WalrusConfig
from jaxretro.converters.walrus import CONFIG
from jaxretro.converters.walrus_keys import walrus_rows
from jaxretro.core.noise import NoiseConfig
from jaxretro.core.observation import observe
from jaxretro.layers.building import blank
from jaxretro.training.objectives import WindowLoss
from jaxretro.training.optimizer import groups_for_data
from jaxretro.training.windows import Batch
from workloads import Job, Work, in_jax
from workloads import walrus as w


def step(job: Job) -> Work:
    return _step(job, job.sizes.blocks, job.sizes.step_batch, job.sizes.step_members)


def half_step(job: Job) -> Work:
    return _step(job, job.sizes.half_blocks, batch=1, members=2)


def simulator(job: Job, blocks: int | None = None) -> Walrus:
    sizes = job.sizes
    config = WalrusConfig(
        **{"fields": w.FIELD_MAP, "history": sizes.history, "blocks": blocks or sizes.blocks},
        **{"width": sizes.width, "heads": sizes.heads, "inner": sizes.inner},
    )
    sim = blank(Walrus, config, jaxretro.Binding(), NoiseConfig())
    sim = in_jax.silenced(in_jax.filled(job, sim, walrus_rows(config, NoiseConfig())))
    return sim.bind(in_jax.trajectory(w.windows(sizes, 1)[0]))


def draws(job: Job) -> dict[str, np.ndarray]:
    frames = job.sizes.rollout_frames
    return {"pixel_rolls": np.tile(w.PIXEL_ROLLS, (frames, 1)), "token_rolls": w.token_rolls(frames, job.sizes.blocks)}


def write_original(job: Job, folder: Path) -> None:
    sim, sizes = simulator(job), job.sizes
    in_jax.write_state_dict(folder / "walrus.pt", sim, walrus_rows(sim.config, None))
    convolutions = {"activation": {"_target_": "SiLU"}, "base_kernel_size3d": [[8, 4]] * 3}
    model = {
        "_target_": "IsotropicModel",
        "encoder": {"_target_": "SpaceBagAdaptiveDVstrideEncoder", **convolutions},
        "decoder": {"_target_": "AdaptiveDVstrideDecoder", **convolutions},
        "processor": {
            "_target_": "SpaceTimeSplitBlock",
            "space_mixing": {"_target_": "FullAttention", "num_heads": sizes.heads},
            "time_mixing": {"_target_": "AxialTimeAttention", "num_heads": sizes.heads},
            "channel_mixing": {"_target_": "Identity"},
        },
        **{"hidden_dim": sizes.width, "intermediate_dim": sizes.inner, "processor_blocks": sizes.blocks},
    }
    run = {
        "model": model,
        "trainer": {"revin": {"_target_": "SamplewiseRevNormalization"}, "prediction_type": "delta"},
        "data": {"field_index_map_override": w.FIELD_MAP, "module_parameters": {"n_steps_input": sizes.history}},
    }
    (folder / CONFIG).write_text(yaml.safe_dump(run))


def _step(job: Job, blocks: int, batch: int, members: int) -> Work:
    sim, windows = simulator(job, blocks), [in_jax.trajectory(window) for window in w.windows(job.sizes, batch)]
    stacked = jax.tree.map(lambda *arrays: np.stack(arrays), *(observe(sim, each, len(each)) for each in windows))
    return in_jax.training(sim, WindowLoss("crps", members), Batch(stacked), groups_for_data(sim, sim, windows[0]))
