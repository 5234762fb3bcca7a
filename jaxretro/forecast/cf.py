"""The variables of a forecast file, with their names, dimensions and attributes under the CF conventions."""

import re
from collections.abc import Iterable
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np

from jaxretro.core.trajectory import Trajectory
from jaxretro.forecast.collection import Collection

BROKEN = "first_nonfinite_step"

# Others, such as `bounds` or `scale_factor`, would speak of what this file does not hold.
_OF_FIELDS = ("long_name", "standard_name", "units")
_OF_AXES = (*_OF_FIELDS, "axis", "positive")
_TIME_UNIT = re.compile(r"(nano|micro|milli)?seconds?|[num]?s|secs?|minutes?|min|hours?|hr?|days?|d")


class Variable(NamedTuple):
    """Without `values`, it is float32, and NaN until the forecasts fill it."""

    dimensions: tuple[str, ...]
    attributes: dict[str, Any]
    values: np.ndarray | None = None


class Layout:
    """
    Attributes:
        sizes: of the dimensions.
        variables: by name, coordinates first.
        names: of the variable for each kind of values, such as `members` or `mean`, and each channel's number.
        attributes: the file's own.
    """

    def __init__(self, forecasts: Collection) -> None:
        self._forecasts, first = forecasts, forecasts.sources[0]
        self._outer, self.lead = tuple(forecasts.dimensions), "lead" if forecasts.dimensions else "time"
        self.sizes = forecasts.dimensions | {self.lead: forecasts.steps}
        self.variables: dict[str, Variable] = {}
        self.names: dict[tuple[str, int], str] = {}
        self.attributes = _file_attributes(forecasts)

        self._add_cases()
        self._add_times(first.trajectory.dataset.attributes_of("time") if first.trajectory.interval else {})
        contents = forecasts.contents
        self._add_axis("member", np.arange(forecasts.members), _named("ensemble member", "realization", "1"))
        broken = np.zeros((*forecasts.dimensions.values(), forecasts.members), int)
        about = _named("first step with a value that is not finite, counted from 1; or 0")
        self.variables[BROKEN] = Variable((*self._outer, "member"), about, broken)
        if contents.quantiles:
            self._add_axis("quantile", contents.quantiles, _named("probability below the quantile", units="1"))
        if contents.intervals:
            self._add_axis("coverage", contents.intervals, _named("probability within the interval", units="1"))
        self._space = self._add_space(first.trajectory)
        self._add_fields(first.sim.names, first.trajectory)

    def _add_cases(self) -> None:
        sources = self._forecasts.sources
        given = np.array([source.starts for source in sources])
        numbers = np.array([source.number for source in sources])
        self._add_over("trajectory", ("trajectory",), numbers, _named("number of the trajectory in the data"))
        if (given == given[0]).all():
            self._add_over("start", ("start",), given[0], _named("frames given"))
        else:
            self._add_over("start", ("start",), np.arange(given.shape[1]), _named("number of the start"))
        self._add_over("frames_given", self._outer, given, _named("frames given"))

    def _add_times(self, of_data: dict[str, str]) -> None:
        steps, forecasts = range(self._forecasts.steps), self._forecasts
        frames = np.array([np.append(start - 1, source.frames(start, steps)) for _, source, start in forecasts])
        times = np.array(
            [
                source.trajectory.times_from(start, own)
                for (_, source, start), own in zip(forecasts, frames, strict=True)
            ]
        )
        clock: dict[str, str] = {key: of_data[key] for key in ("units", "calendar") if key in of_data}
        unit, *epoch = re.split(r"\s+since\s+", clock.get("units", "").strip())
        clock = {"calendar": "standard"} | clock if epoch else clock

        def dated(name: str) -> dict[str, str]:
            """CF's standard names of times are only for those that have an epoch."""
            return _named(name.replace("_", " "), name if epoch else "") | clock

        along = (*self._outer, self.lead)
        if self._outer:
            self._add_axis("lead", np.arange(1, len(steps) + 1), _named("steps since the last given frame"))
        self._add_over("time", along, times[:, 1:], dated("time"))
        self._add_over("frame", along, frames[:, 1:], _named("index of the data's frame that is predicted"))
        self._add_over("forecast_reference_time", self._outer, times[:, 0], dated("forecast_reference_time"))
        period = _named(
            "time since the last given frame", "forecast_period" if _TIME_UNIT.fullmatch(unit) else "", unit
        )
        periods = times[:, 1:] - times[:, :1]
        if np.allclose(periods, periods[:1], rtol=1e-9, atol=0):
            self._add_over("forecast_period", (self.lead,), periods[0], period)
        else:
            self._add_over("forecast_period", along, periods, period)

    def _add_space(self, trajectory: Trajectory) -> tuple[str, ...]:
        names = []
        for axis, size in zip(trajectory.axes, trajectory.grid, strict=True):
            names.append(name := self._unused(axis, "_axis"))
            about = _named(axis) | _kept(trajectory, axis, _OF_AXES)
            self._add_axis(name, trajectory.coordinates.get(axis, np.arange(size)), about)
        return tuple(names)

    def _add_fields(self, channels: tuple[str, ...], trajectory: Trajectory) -> None:
        # A field has first claim on its name, before what is derived from another.
        bases: list[str] = []
        for name in channels:
            bases.append(self._unused(name, "_field", bases))
        sources = np.array([_printable(source.trajectory.source) for source in self._forecasts.sources], object)
        self._add_over(self._unused("source", "_", bases), ("trajectory",), sources, _named("source of the trajectory"))
        labels = {name: each.dimensions for name, each in self.variables.items() if each.dimensions != (name,)}

        for channel, base in enumerate(bases):
            about = _named(channels[channel]) | _kept(trajectory, channels[channel], _OF_FIELDS)
            for kind, (own, attributes) in self._kinds(channel, bases, about).items():
                name = base if kind == "members" else self._unused(f"{base}_{kind}", "_", bases)
                dimensions = (*self._outer, *own, self.lead, *self._space)
                linked = " ".join(label for label, along in labels.items() if set(along) <= set(dimensions))
                self.variables[name] = Variable(dimensions, attributes | {"coordinates": linked})
                self.names[kind, channel] = name

    def _kinds(
        self, channel: int, bases: list[str], about: dict[str, str]
    ) -> dict[str, tuple[tuple[str, ...], dict[str, str]]]:
        """Those that the file holds, with the dimension that each has of its own, and its attributes."""
        contents, field = self._forecasts.contents, about["long_name"]

        def called(what: str, **more: str) -> dict[str, str]:
            return about | {"long_name": f"{what} of {field}"} | more

        kinds: dict[str, tuple[tuple[str, ...], dict[str, str]]] = {}
        if contents.members:
            kinds["members"] = ("member",), about
        if contents.truth:
            kinds["truth"] = (), called("true value")
        if contents.mean:
            kinds["mean"] = (), called("ensemble mean", cell_methods="realization: mean")
        if contents.spread:
            kinds["spread"] = (), called("ensemble spread", cell_methods="realization: standard_deviation")
        if contents.quantiles:
            kinds["quantile"] = ("quantile",), called("quantile")
        if contents.intervals:
            kinds |= {side: (("coverage",), called(f"{side} bound")) for side in ("lower", "upper")}
        if limits := contents.thresholds[channel]:
            axis = self._unused(f"{bases[channel]}_threshold", "_", bases)
            self._add_axis(axis, limits, called("threshold"))
            kinds["exceedance"] = (axis,), _named(f"probability of {field} above the threshold", units="1")
        return kinds

    def _add_axis(self, name: str, values: Any, attributes: dict[str, str]) -> None:
        self.sizes[name] = len(values)
        self.variables[name] = Variable((name,), attributes, np.asarray(values))

    def _add_over(self, name: str, along: Iterable[str], values: np.ndarray, attributes: dict[str, str]) -> None:
        """Along those of the dimensions that the file has."""
        dimensions = tuple(each for each in along if each in self.sizes)
        self.variables[name] = Variable(dimensions, attributes, values.reshape([self.sizes[d] for d in dimensions]))

    def _unused(self, name: str, suffix: str, also_taken: Iterable[str] = ()) -> str:
        name = re.sub(r"[/\x00-\x1f]", "_", _printable(name))  # a slash would open a group
        while name in (*self.variables, *also_taken):
            name += suffix
        return name


def _file_attributes(forecasts: Collection) -> dict[str, Any]:
    first = forecasts.sources[0]
    attributes = {
        "Conventions": "CF-1.10",
        "title": "Ensemble forecast",
        "history": f"Written by jaxretro {version('jaxretro')}",
        "source": _printable(first.trajectory.source if len(forecasts) == 1 else first.trajectory.dataset.name),
        "start": None if forecasts.dimensions else first.starts[0],
        "seed": forecasts.seed,
        "precision": first.sim.precision,
        "perturbation": forecasts.perturbation or None,
        "symmetries": "sampled" if forecasts.symmetries else None,
        "calibration": next((str(source.calibration) for source in forecasts.sources if source.calibration), None),
    }
    return {name: value for name, value in attributes.items() if value not in (None, "")}


def _named(long_name: str, standard_name: str = "", units: str = "") -> dict[str, str]:
    attributes = {"long_name": long_name, "standard_name": standard_name, "units": units}
    return {key: _printable(value) for key, value in attributes.items() if value}


def _kept(trajectory: Trajectory, name: str, keys: Iterable[str]) -> dict[str, str]:
    return {key: value for key, value in trajectory.dataset.attributes_of(name).items() if key in keys and value}


def _printable(text: str) -> str:
    """A file's name need not be UTF-8."""
    return text.encode(errors="backslashreplace").decode()
