"""Runs of Walrus's trainer, of a Walrus or a Poseidon, with seeded data. `data/walrus/trainer.npz` has its results."""

import shutil

import numpy as np
import torch
import yaml
from helpers import DATA, merged, seeded, seeded_weight

from jaxretro import write_well
from jaxretro.backbones.poseidon import Poseidon, PoseidonConfig
from jaxretro.converters.poseidon_config import wrapped_settings
from jaxretro.converters.poseidon_keys import poseidon_rows
from jaxretro.converters.table import as_state_dict
from jaxretro.core.binding import Binding
from jaxretro.core.weights import named_arrays
from jaxretro.layers.building import blank

NAMES = ["density", "pressure", "velocity_x", "velocity_y"]
WALRUS = yaml.safe_load((DATA / "walrus/periodic_2d/extended_config.yaml").read_text())["model"]
ROWS = {"log10_density": 3, "pressure": 4, "velocity_x": 5, "velocity_y": 6, "velocity_z": 7, "mask": 8}
POSEIDON = {"_target_": "walrus.models.ScOTWrapper", "image_size": 32, "num_channels": 5, "num_out_channels": 5}
POSEIDON |= {"embed_dim": 4, "depths": [2], "num_heads": [2], "skip_connections": [1], "window_size": 4}
POSEIDON |= {"use_conditioning": True, "drop_path_rate": 0.0}
OBLONG = {"image_size": [24, 40], "depths": [2, 2], "num_heads": [2, 2], "skip_connections": [1, 0]}
LOGGED = {"field_transforms": {"density": "torch.log10"}, "normalization_path": "logged_stats.yaml"}
RESIZE = {"_target_": "the_well.data.augmentation.Resize", "target_size": [12, 12], "interpolation_mode": "bilinear"}


def settings(model, normalisation, prediction, frames=3, dataset=LOGGED, **data):
    return {
        "model": model,
        "trainer": {
            "revin": {"_target_": f"walrus.trainer.normalization_strat.{normalisation}RevNormalization"},
            "prediction_type": prediction,
        },
        "data": {
            "field_index_map_override": ROWS,
            "module_parameters": {"n_steps_input": frames, "well_dataset_info": {"gas": dataset}},
        }
        | data,
    }


RUNS = {
    "walrus_by_sample": settings(WALRUS, "MeanStdSamplewise", "delta"),
    "walrus_by_dataset": settings(WALRUS, "MeanStdGlobal", "delta"),
    "poseidon_oblong": settings(POSEIDON | OBLONG, "MeanStdGlobal", "delta", 2),
    "poseidon_by_sample": settings(POSEIDON, "MeanStdSamplewise", "delta"),
    "poseidon_resized": settings(
        POSEIDON | {"image_size": 12, "patch_size": 2, "num_out_channels": 4},
        *("MeanStdGlobal", "full", 1, {}),
        transform=RESIZE,
    ),
}


def write_gas(folder, grid=(32, 32)):
    """A positive field, a vector with a mean, and a solid corner; with the statistics of log10(density) beside it."""
    logged = np.float32([2.5, 3, -1, 0.5]) * np.ones((1, 1, 1, 1, 1)) + 0.3 * seeded("gas", 1, 5, *grid, 4)
    logged += 0.1 * np.arange(5).reshape(1, 5, 1, 1, 1)
    mask = np.zeros((*grid, 1))
    mask[:5, :7] = 1
    described = {
        "names": NAMES,
        "boundaries": ["periodic", "wall"],
        "constant_fields": mask,
        "constant_names": ["mask"],
    }
    write_well(folder / "logged", logged, **described)
    raw = np.concatenate([10 ** logged[..., :1], logged[..., 1:]], axis=-1)
    write_well(folder / "gas", dict.fromkeys(["train", "test"], raw), **described)
    shutil.copy(folder / "logged/stats.yaml", folder / "gas/logged_stats.yaml")
    return folder / "gas"


def write_run(folder, values, changes=None):
    folder.mkdir(parents=True)
    (folder / "extended_config.yaml").write_text(yaml.safe_dump(merged(values, changes or {})))
    if values["model"] is WALRUS:
        shutil.copy(DATA / "walrus/periodic_2d/walrus.pt", folder / "coalesced.pth")
        return folder
    config = PoseidonConfig(**wrapped_settings(values, folder)[0])
    tensors = as_state_dict(list(poseidon_rows(config)), named_arrays(blank(Poseidon, config, Binding(), None)))
    state = {f"inner_model.{key}": torch.tensor(seeded_weight(key, each.shape) / 2) for key, each in tensors.items()}
    torch.save({"app": {"model": state}}, folder / "full_checkpoint.pt")
    return folder
