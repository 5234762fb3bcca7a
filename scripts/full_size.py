"""The shipped configs, their models and The Well's datasets at full size, as shapes that take no memory."""

import functools
from typing import Any

import jax
import numpy as np

from jaxretro import Simulator, Trajectory
from jaxretro._util.settings import shipped
from jaxretro.backbones.poseidon import Poseidon, PoseidonConfig
from jaxretro.backbones.poseidon.simulator import raw_binding
from jaxretro.layers.building import blank, build
from jaxretro.training.job import JobConfig, job_config, starting_model

RB, EULER, SHEAR = "rayleigh_benard", "euler_multi_quadrants", "shear_flow"
TRL, VI, MIXTURE = "turbulent_radiative_layer_2D", "viscoelastic_instability", "halfwalrus_mixture"

_VELOCITY = "velocity_x velocity_y"
_EULER = (512, 512), "energy density pressure momentum_x momentum_y", ""
_ACOUSTIC = (256, 256), f"pressure {_VELOCITY}", "density speed_of_sound", [("wall", "open")] * 2, ""
#: The grid, fields, constant fields, boundaries and scalars.
DATASETS: dict[str, tuple[Any, ...]] = {
    RB: ((512, 128), f"buoyancy pressure {_VELOCITY}", "", ["periodic", "wall"], "Rayleigh Prandtl"),
    f"{EULER}_openBC": (*_EULER, "open", "gamma"),
    f"{EULER}_periodicBC": (*_EULER, "periodic", "gamma"),
    SHEAR: ((256, 512), f"tracer pressure {_VELOCITY}", "", "periodic", "Reynolds Schmidt"),
    TRL: ((128, 384), f"density pressure {_VELOCITY}", "", ["periodic", "open"], "tcool"),
    VI: ((512, 512), f"pressure c_zz {_VELOCITY} C_xx C_xy C_yx C_yy", "", ["periodic", "wall"], "Re Wi"),
    "acoustic_scattering_maze": _ACOUSTIC,
    "acoustic_scattering_discontinuous": _ACOUSTIC,
    "gray_scott_reaction_diffusion": ((128, 128), "A B", "", "periodic", "F k"),
    "helmholtz_staircase": ((1024, 256), "pressure_re pressure_im", "mask", ["open", ("wall", "open")], "omega"),
    # No config names it. It stands for users' 3D data, on which Walrus has 17 x 17 x 17 tokens.
    "open_3d": ((64, 64, 64), f"density pressure {_VELOCITY} velocity_z", "", "open", ""),
}
_RELEASED_WALRUS = {"width": 1408, "blocks": 40, "heads": 16, "inner": 352, "history": 6}
_RELEASED_ROWS = 67


def trajectories(dataset: str) -> list[Trajectory]:
    """One for each part."""
    return [
        _trajectory(part) for part in ([dataset] if dataset in DATASETS else shipped(f"datasets/{dataset}")["parts"])
    ]


def _trajectory(part: str) -> Trajectory:
    grid, fields, constants, boundaries, scalars = DATASETS[part]
    names, constant_names = fields.split(), constants.split()
    return Trajectory(
        np.broadcast_to(np.float32(1), (60, *grid, len(names))),
        names=names,
        constant_fields=np.ones((*grid, len(constant_names))) if constant_names else None,
        constant_names=constant_names or None,
        boundaries=boundaries,
        scalars=dict.fromkeys(scalars.split(), 2.0),
        dataset=part,
    )


def configured(name: str, dataset: str) -> JobConfig:
    """`name` is that of a config under `paper/`."""
    source = {"base": "family", "autoencoder": "family"}.get(name.split("/")[1], "checkpoint")
    source = "checkpoint" if name == "poseidon/base" else "autoencoder" if name == "lola/base" else source
    source = "autoencoder" if name.endswith("scratch") else source
    return job_config(f"paper/{name}", [f"dataset={dataset}", "data=d", *[f"{source}=c"] * (source != "family")])


@functools.cache
def prepared(name: str, dataset: str) -> tuple[JobConfig, list[Trajectory], Simulator]:
    """The config, the data, and the model after all earlier stages."""
    config, family, data = configured(name, dataset), name.split("/")[0], trajectories(dataset)
    if name == "poseidon/base":
        earlier = blank(Poseidon, PoseidonConfig(), raw_binding(PoseidonConfig()), None)
    elif config.checkpoint:
        earlier = prepared(f"{family}/base", MIXTURE if family == "halfwalrus" else dataset)[2]
    else:
        earlier = config.autoencoder and prepared("lola/autoencoder", dataset)[2]
    sim = jax.eval_shape(lambda x: starting_model(config, data, x).adapt(data, jax.random.key(0)), earlier)
    return config, data, sim


def released_walrus(dataset: str) -> Simulator:
    """The 1.29 billion weights of `polymathic-ai/walrus`, tied to a dataset's fields."""
    data = trajectories(dataset)
    names = [*data[0].names, *(data[0].constant_names or ()), "velocity_z", "momentum_z"]
    fields = dict(zip(dict.fromkeys(names), range(3, _RELEASED_ROWS), strict=False)) | {"C_zz": _RELEASED_ROWS - 1}
    history = {"history": 3} if len(data[0].grid) == 3 else {}
    return jax.eval_shape(
        lambda key: build("walrus", _RELEASED_WALRUS | history | {"fields": fields}, data, key), jax.random.key(0)
    )
