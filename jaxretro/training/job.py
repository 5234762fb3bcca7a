"""Any training that a config describes: from a checkpoint or from scratch, plain, with noise or by diffusion."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import jax
import psutil
from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt

from jaxretro._util.composition import compose
from jaxretro._util.errors import InputError, MemoryLimitError, listing
from jaxretro._util.memory import bytes_per_device
from jaxretro._util.settings import Location, merged, override, parse, settings, shipped, shipped_names, unparse
from jaxretro.checkpoint import load_on_host
from jaxretro.core.binding import Binding, Channel
from jaxretro.core.family import BUILT_IN, find_family
from jaxretro.core.noise import DiffusionConfig, NoiseConfig
from jaxretro.core.simulator import Simulator
from jaxretro.core.trajectory import Trajectory
from jaxretro.core.weights import shapes_of
from jaxretro.data.dataset import open_data, splits_of
from jaxretro.layers.building import as_denoiser, blank, configure
from jaxretro.layers.modulation import blank_branch, retrofit
from jaxretro.training.config import TrainConfig, matched_finetuning
from jaxretro.training.estimate import Estimate, estimate
from jaxretro.training.loop import train
from jaxretro.training.run_folder import read_record
from jaxretro.training.scratch import new_model

log = logging.getLogger(__name__)

Locations = Annotated[
    tuple[Location, ...],
    Field(min_length=1),
    BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value]),
]


@settings
class ModelConfig(TrainConfig):
    """`model` changes the simulator's own settings, and `noise` adds a branch to one that has none.

    `interval` is the time between frames that the result is for, if not the checkpoint's.
    """

    model: dict[str, Any] = dataclasses.field(default_factory=dict)
    noise: NoiseConfig | None = None
    interval: PositiveFloat | Literal["data", "any"] | None = None


@settings
class JobConfig(ModelConfig):
    data: Locations
    checkpoint: Location | None = None
    family: str | None = None
    autoencoder: Location | None = None
    diffusion: DiffusionConfig | None = None
    time_stride: PositiveInt | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.checkpoint is None) == (self.family is None):
            raise ValueError("give either a checkpoint to start from, or a family to train from scratch")
        if self.checkpoint and self.autoencoder:
            raise ValueError("a checkpoint keeps its own autoencoder; autoencoder= is for a latent model from scratch")
        if self.noise and self.diffusion:
            raise ValueError("give either noise or diffusion, not both")


def job_config(source: str, assignments: Sequence[str]) -> JobConfig:
    """From a YAML file or the name of a shipped one, with the user's `key=value` assignments on top."""
    given = override({}, assignments)
    name, data = _locate_data(compose(source, "", assignments), given)
    values = compose(source, name, assignments) | data
    if missing := [f"{key}=" for key, value in values.items() if value == "???"]:
        raise InputError(f"{source} needs {listing(missing).replace('data=', 'data= or dataset=')}")
    if values.get("match") is not None:
        values = merged(values | _matched(_location(values, "match")), given)
    return parse(JobConfig, {key: values[key] for key in values if key not in ("dataset", "well", "match")}, source)


def _locate_data(values: dict[str, Any], given: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The name that chooses a config's rows, and `data` if it follows from `dataset`. What was `given` wins."""
    name, data = values.get("dataset"), values.get("data", "???")
    if name is not None and name not in (names := shipped_names("datasets")):
        raise InputError(f"there is no dataset {name!r}; the choices are {listing(names, 99)}. For others, give data=")
    if data != "???" and "dataset" not in given:
        return open_data(parse(Locations, data, "data")[0], "train").name, {}  # type: ignore[arg-type]
    if name is None or "data" in given:
        return name or "", {}
    well, parts = _location({"well": "."} | values, "well"), shipped(f"datasets/{name}")["parts"]
    if absent := [part for part in parts if not (well / "datasets" / part).is_dir()]:
        raise InputError(
            f"{well / 'datasets'} lacks {listing(absent)}; set well= to the folder that holds `datasets`, or download: "
            f"the-well-download --base-path {well} --dataset {absent[0]}"
        )
    return name, {"data": [well / "datasets" / part for part in parts]}


def _location(values: dict[str, Any], key: str) -> Path:
    return parse(Location, values[key], key)  # type: ignore[arg-type]


def _matched(run: Path) -> dict[str, Any]:
    if "start_checksum" not in (stored := read_record(run)):
        raise InputError(f"match= must name a run folder, which {run} is not")
    own = {field.name: stored[field.name] for field in dataclasses.fields(TrainConfig)}
    # In a run from scratch, `model` holds sizes, which the checkpoint has of its own.
    shared = () if stored.get("family") else ("model", "time_stride", "interval")
    changes = {key: stored[key] for key in shared if key in stored}
    return unparse(matched_finetuning(parse(TrainConfig, own, run / "config.yaml"))) | changes | {"noise": None}


def run_job(config: JobConfig, out: Path | None) -> Estimate | None:
    data, validation = open_splits(config.data)
    start = config.checkpoint or config.autoencoder
    sim = starting_model(config, data, start and load_on_host(start), out)
    return train_or_estimate(sim, data, validation, config, out)


def open_splits(datasets: Sequence[Path]) -> tuple[list[Trajectory], list[Trajectory] | None]:
    """The trajectories of the train splits, and of the valid splits if there are any."""
    opened = [splits_of(path, ("train", "valid")) for path in datasets]
    data, validation = ([each for splits in opened for each in splits.get(name, ())] for name in ("train", "valid"))
    return data, validation or None


def starting_model(config: JobConfig, data: Sequence[Trajectory], loaded: Any, run: Path | None = None) -> Simulator:
    """`loaded` is what `checkpoint` or `autoencoder` names, if either does."""
    key = jax.random.key(config.seed)
    if config.family:
        require_buildable(config.family, config.model)
        sim = new_model(run, config.family, config.model, data, key, loaded)
    else:
        sim = configure(loaded, **config.model)
    if config.time_stride:  # it counts the frames of this data, whatever the checkpoint's were
        sim = sim if sim.binding.interval == "any" else sim.with_interval(None)
        sim = sim.with_binding(dataclasses.replace(sim.binding, time_stride=config.time_stride))
    return with_noise(sim, config) if config.diffusion is None else as_denoiser(sim, config.diffusion, key)


def with_noise(sim: Simulator, config: ModelConfig) -> Simulator:
    if sim.noise_config is None and config.noise is not None:
        _require_memory(blank_branch(shapes_of(sim), config.noise), "noise")
        return retrofit(
            sim, key=jax.random.key(config.seed), features=config.noise.features, blocks=config.noise.blocks
        )
    if config.noise not in (None, sim.noise_config):
        raise InputError("the checkpoint has a noise branch already, so the noise settings cannot change")
    if sim.noise_config is not None:
        log.info("The checkpoint has a noise branch already; training it further")
    return sim


def require_buildable(name: str, model: Mapping[str, Any]) -> None:
    """Refuses bad settings, and sizes too large for any data, before a weight is drawn."""
    family = find_family(name)
    family.scratch_config(model)
    if name not in BUILT_IN:  # another's may need the data's own fields
        return
    sizes = family.parse({key: model[key] for key in model if key not in family.scratch_defaults})
    _require_memory(blank(family.simulator, sizes, Binding(channels=(Channel(name="any"),)), None), "model")


def _require_memory(shapes: Simulator, setting: str) -> None:
    if (size := bytes_per_device(shapes)) > psutil.virtual_memory().total:
        raise MemoryLimitError(f"the weights alone would take {size / 1e9:,.0f} GB; choose smaller sizes in {setting}")


def train_or_estimate(
    sim: Simulator, data: list[Trajectory], validation: list[Trajectory] | None, config: ModelConfig, out: Path | None
) -> Estimate | None:
    """No `out` means a dry run."""
    if config.interval is not None:
        sim = sim.with_interval(None if config.interval == "data" else config.interval)
    sim = jax.device_get(sim)  # weights that were just drawn would stay on the first device, beside the state
    if out is None:
        return estimate(sim, data, config)
    train(sim, data, config, validation=validation, out=out)
    return None
