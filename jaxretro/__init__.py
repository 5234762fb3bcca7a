"""Retrofit deterministic PDE simulators into calibrated ensemble models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxretro._util.errors import InputError as InputError
    from jaxretro.checkpoint import load as load
    from jaxretro.checkpoint import save as save
    from jaxretro.core.binding import Binding as Binding
    from jaxretro.core.binding import Channel as Channel
    from jaxretro.core.family import Family as Family
    from jaxretro.core.observation import Observation as Observation
    from jaxretro.core.prediction import Prediction as Prediction
    from jaxretro.core.scales import standardising_binding as standardising_binding
    from jaxretro.core.simulator import Simulator as Simulator
    from jaxretro.core.trajectory import Trajectory as Trajectory
    from jaxretro.data.dataset import open_data as open_data
    from jaxretro.data.dataset import open_well as open_well
    from jaxretro.data.own import write_well as write_well
    from jaxretro.evaluation.calibrating import calibrate as calibrate
    from jaxretro.evaluation.scoring import evaluate as evaluate
    from jaxretro.evaluation.setting_up import choose_perturbation as choose_perturbation
    from jaxretro.forecast.ensembles import first_nonfinite as first_nonfinite
    from jaxretro.forecast.ensembles import rollout as rollout
    from jaxretro.forecast.ensembles import stream as stream
    from jaxretro.forecast.netcdf import forecast_dataset as forecast_dataset
    from jaxretro.forecast.netcdf import write_forecast as write_forecast
    from jaxretro.layers.building import configure as configure
    from jaxretro.layers.modulation import Modulation as Modulation
    from jaxretro.layers.modulation import retrofit as retrofit
    from jaxretro.scores.crps import fair_crps as fair_crps
    from jaxretro.scores.metrics import spread_skill_ratio as spread_skill_ratio
    from jaxretro.scores.metrics import vrmse as vrmse
    from jaxretro.training.config import TrainConfig as TrainConfig
    from jaxretro.training.loop import train as train

# Imported on first use: JAX, Flax and Orbax take seconds to load, which `jaxretro --help` should not pay.
_MODULES = {
    "Binding": "core.binding",
    "Channel": "core.binding",
    "Family": "core.family",
    "InputError": "_util.errors",
    "Modulation": "layers.modulation",
    "Observation": "core.observation",
    "Prediction": "core.prediction",
    "Simulator": "core.simulator",
    "TrainConfig": "training.config",
    "Trajectory": "core.trajectory",
    "choose_perturbation": "evaluation.setting_up",
    "calibrate": "evaluation.calibrating",
    "configure": "layers.building",
    "evaluate": "evaluation.scoring",
    "fair_crps": "scores.crps",
    "first_nonfinite": "forecast.ensembles",
    "forecast_dataset": "forecast.netcdf",
    "load": "checkpoint",
    "open_data": "data.dataset",
    "open_well": "data.dataset",
    "retrofit": "layers.modulation",
    "rollout": "forecast.ensembles",
    "save": "checkpoint",
    "spread_skill_ratio": "scores.metrics",
    "standardising_binding": "core.scales",
    "stream": "forecast.ensembles",
    "train": "training.loop",
    "vrmse": "scores.metrics",
    "write_forecast": "forecast.netcdf",
    "write_well": "data.own",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'jaxretro' has no attribute {name!r}")
    return getattr(import_module(f"jaxretro.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
