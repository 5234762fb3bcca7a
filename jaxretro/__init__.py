"""Retrofit deterministic PDE simulators into calibrated ensemble models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxretro.backbones import configure as configure
    from jaxretro.binding import Binding as Binding
    from jaxretro.binding import Channel as Channel
    from jaxretro.checkpoint import load as load
    from jaxretro.checkpoint import save as save
    from jaxretro.data.own import write_well as write_well
    from jaxretro.data.statistics import standardising_binding as standardising_binding
    from jaxretro.data.well import open_well as open_well
    from jaxretro.errors import InputError as InputError
    from jaxretro.evaluation.scoring import evaluate as evaluate
    from jaxretro.forecast import first_nonfinite as first_nonfinite
    from jaxretro.forecast import rollout as rollout
    from jaxretro.forecast import stream as stream
    from jaxretro.noise import Modulation as Modulation
    from jaxretro.noise import retrofit as retrofit
    from jaxretro.scores.crps import fair_crps as fair_crps
    from jaxretro.scores.metrics import spread_skill_ratio as spread_skill_ratio
    from jaxretro.scores.metrics import vrmse as vrmse
    from jaxretro.simulator import Observation as Observation
    from jaxretro.simulator import Prediction as Prediction
    from jaxretro.simulator import Simulator as Simulator
    from jaxretro.training.config import TrainConfig as TrainConfig
    from jaxretro.training.loop import train as train
    from jaxretro.trajectory import Trajectory as Trajectory

# Imported on first use: JAX, Flax and Orbax take seconds to load, which `jaxretro --help` should not pay.
_MODULES = {
    "Binding": "binding",
    "Channel": "binding",
    "InputError": "errors",
    "Modulation": "noise",
    "Observation": "simulator",
    "Prediction": "simulator",
    "Simulator": "simulator",
    "TrainConfig": "training.config",
    "Trajectory": "trajectory",
    "configure": "backbones",
    "evaluate": "evaluation.scoring",
    "fair_crps": "scores.crps",
    "first_nonfinite": "forecast",
    "load": "checkpoint",
    "open_well": "data.well",
    "retrofit": "noise",
    "rollout": "forecast",
    "save": "checkpoint",
    "spread_skill_ratio": "scores.metrics",
    "standardising_binding": "data.statistics",
    "stream": "forecast",
    "train": "training.loop",
    "vrmse": "scores.metrics",
    "write_well": "data.own",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'jaxretro' has no attribute {name!r}")
    return getattr(import_module(f"jaxretro.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
