"""The Well's published baselines, which `the_well` builds from a `config.json`, to a simulator."""

import dataclasses
import importlib
import importlib.metadata
import importlib.util
import logging
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import jax.numpy as jnp
import numpy as np
from pydantic import Field

from jaxretro._util.errors import InputError, by, listing
from jaxretro._util.extras import import_extra
from jaxretro._util.settings import parse, settings
from jaxretro.backbones.imported.simulator import normalised, read_conditions, stacked
from jaxretro.converters.channels import Data, training_data
from jaxretro.converters.converting import Converter
from jaxretro.converters.imported import find_weights
from jaxretro.converters.importing import from_torch
from jaxretro.converters.saved_weights import load_into, read_tensors
from jaxretro.converters.source import Source
from jaxretro.core.binding import Binding, Channel
from jaxretro.core.scales import standardising_binding, training_statistics
from jaxretro.core.simulator import Simulator
from jaxretro.core.trajectory import Trajectory
from jaxretro.data.dataset import find_splits, open_data

log = logging.getLogger(__name__)

#: All the code that a baseline's files can select: a class, and its module in `the_well.benchmark.models`.
MODELS = {"FNO": "fno", "TFNO": "tfno", "UNetClassic": "unet_classic", "UNetConvNext": "unet_convnext"}
_PACKAGE, _NEURALOPERATOR = "the_well.benchmark.models", "0.3.0"
_INSTALL = (
    'Run `pip install "the_well[benchmark]==1.1.0"`, if need be in another environment; '
    "the converted checkpoint needs none of it"
)
_LEAST_SCALE = 1e-4

Size = Annotated[int, Field(ge=1, le=4096)]
Depth = Annotated[int, Field(ge=0, le=32)]


@settings
class _Arguments:
    """Those of all four classes; None where the config has none."""

    dim_in: Size
    dim_out: Size
    n_spatial_dims: Literal[1, 2, 3]
    spatial_resolution: tuple[int, ...]
    modes1: Size | None = None
    modes2: Size | None = None
    modes3: Size | None = None
    hidden_channels: Size | None = None
    init_features: Size | None = None
    stages: Depth | None = None
    blocks_per_stage: Depth | None = None
    blocks_at_neck: Depth | None = None
    gradient_checkpointing: bool = False


def convert_baseline(source: Source, data: Data | None = None, predicts: Any = "state", **options: Any) -> Simulator:
    if data is None:
        raise InputError("a baseline of The Well keeps no fields or scales; name its dataset with --data or data=")
    weights, arguments = find_weights(source.path), parse(_Arguments, source.values, source.config, extra="forbid")
    name, train = _model_of(read_tensors(weights), weights), _with_scales(data)
    binding = options.pop("binding", None) or _well_binding(train)
    history = _history(arguments, binding, train[0])
    given = {key: value for key, value in vars(arguments).items() if value is not None}
    build = well_class(name)
    try:
        module = build(**given | {"gradient_checkpointing": False})
    except (TypeError, AttributeError) as error:
        raise InputError(f"{source.config} does not describe the_well's {name}: {error}") from None
    load_into(module, weights)
    if name.endswith("FNO") and predicts == "state":
        _require_blocks_as_trained(module, train, binding, history)
    return from_torch(module, train, history, predicts, binding, **options)


def well_class(name: str) -> Any:
    """Without running its package's `__init__`, which imports what all other models need, such as torchvision."""
    if _version("the_well") is None:
        raise InputError(f"The Well's {name} is built by its own code. {_INSTALL}")
    if name.endswith("FNO") and (found := _version("neuraloperator")) != _NEURALOPERATOR:
        raise InputError(
            f"The Well's {name} needs neuraloperator {_NEURALOPERATOR}, since later releases build another network, "
            f"and this environment has {found or 'none'}. {_INSTALL}"
        )
    if is_bare := _PACKAGE not in sys.modules:
        sys.modules[_PACKAGE] = importlib.util.module_from_spec(importlib.util.find_spec(_PACKAGE))  # type: ignore[arg-type]
    try:
        return getattr(importlib.import_module(f"{_PACKAGE}.{MODELS[name]}"), name)
    except ImportError as error:
        raise InputError(f"The Well's {name} cannot be imported: {error}. {_INSTALL}") from error
    finally:
        for each in [each for each in sys.modules if is_bare and each.startswith(_PACKAGE)]:
            del sys.modules[each]


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _model_of(tensors: Mapping[str, Any], path: Path) -> str:
    """The config names no class, and FNO's is the same as TFNO's."""
    for name, mark in (
        ("TFNO", "fno_blocks.convs.weight.0.core"),
        ("FNO", "fno_blocks."),
        ("UNetClassic", "encoder1.enc1"),
    ):
        if any(mark in key for key in tensors):
            return name
    if "in_proj.weight" in tensors and any(key.startswith("neck.blocks.") for key in tensors):
        return "UNetConvNext"
    raise InputError(f"{path} holds none of The Well's {listing(MODELS)}; name the code of any other with --model")


def _with_scales(data: Data) -> Sequence[Trajectory]:
    """The scales are in the dataset's `stats.yaml`, so whichever split was downloaded serves."""
    if not isinstance(data, str | os.PathLike):
        return data
    opened = open_data(data, next(iter(find_splits(Path(data))), None))
    if opened.origin.statistics_file:
        return opened
    train = training_data(data)
    log.warning("%s has no stats.yaml, by which The Well scales its fields. Those of its train split stand in", data)
    return train


def _well_binding(train: Sequence[Trajectory]) -> Binding:
    binding, statistics = standardising_binding(train), training_statistics(train)

    def clipped(channel: Channel) -> Channel:
        delta_std = statistics["std_delta"].get(channel.name, 1.0)
        std = statistics["std"][channel.name]
        return dataclasses.replace(channel, std=max(std, _LEAST_SCALE), delta_std=max(delta_std, _LEAST_SCALE))

    return dataclasses.replace(
        binding, channels=tuple(map(clipped, binding.channels)), constants=tuple(map(clipped, binding.constants))
    )


def _history(arguments: _Arguments, binding: Binding, first: Trajectory) -> int:
    history, rest = divmod(arguments.dim_in - len(binding.constants), arguments.dim_out)
    if rest or history < 1 or (len(binding.channels), len(first.grid)) != (arguments.dim_out, arguments.n_spatial_dims):
        raise InputError(
            f"this baseline takes {arguments.dim_in} channels in {arguments.n_spatial_dims}D and forecasts "
            f"{arguments.dim_out}, which does not suit {first.source}: it has {listing(binding.names, 99)} and "
            f"{len(binding.constants)} constant fields in {len(first.grid)}D"
        )
    if first.grid != arguments.spatial_resolution:
        log.warning(
            "This baseline was trained on a %s grid, and the data has %s. If it is another dataset, so are the scales",
            by(arguments.spatial_resolution),
            by(first.grid),
        )
    return history


def _require_blocks_as_trained(module: Any, train: Sequence[Trajectory], binding: Binding, history: int) -> None:
    """Before 1.2, the_well dropped the results of the Fourier blocks. Only the error tells which way weights go."""
    torch = import_extra("torch")
    trajectory = max(train, key=len)
    if len(trajectory) < (span := binding.span(history + 1)):
        return
    window = binding.regrid(trajectory)[(len(trajectory) - span) // 2 :][: span : binding.time_stride]
    frames = binding.normalise(jnp.asarray(binding.select(window)))[None]
    constants = normalised(binding, read_conditions(binding, (), window)).constants
    inputs, following = (np.moveaxis(np.asarray(x), -1, 1) for x in (stacked(frames[:, :-1], constants), frames[:, -1]))

    def error(hook: Any) -> float:
        with torch.no_grad(), module.model.fno_blocks.register_forward_hook(hook):
            return float(np.square(module(torch.tensor(inputs)).numpy() - following).mean())

    as_installed = error(lambda layer, given, y: None)
    without, with_blocks = error(lambda layer, given, y: given[0]), error(lambda layer, given, y: given[0].copy_(y))
    best = min(without, with_blocks)
    if 2 * best < min(as_installed, np.square(following).mean()):
        raise InputError(
            f"these weights were trained {'without' if without == best else 'with'} their Fourier blocks, which "
            f"the_well runs only from 1.2 on: the squared error of a step is {best:.2g} that way, and "
            f"{as_installed:.2g} with this the_well. "
            f"Run `pip install --no-deps the_well=={'1.1.0' if without == best else '1.2.0'}`"
        )


CONVERTER = Converter(
    recognises=lambda source: {"dim_in", "dim_out", "n_spatial_dims"} <= source.values.keys(),
    convert=convert_baseline,
    options=("data", "binding", "predicts", "sites"),
    hub={f"polymathic-ai/{name}-*": ("config.json", "model.safetensors") for name in MODELS},
)
