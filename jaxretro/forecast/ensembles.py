"""Ensemble forecasts, whole or in chunks."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Key, PyTree

from jaxretro._util.compilation import is_traced
from jaxretro._util.errors import InputError
from jaxretro._util.settings import parse
from jaxretro.core.cells import in_solid
from jaxretro.core.family import nearest_family
from jaxretro.core.observation import observe
from jaxretro.core.simulator import Simulator
from jaxretro.core.spans import Spans
from jaxretro.core.symmetries import Symmetries
from jaxretro.core.trajectory import Trajectory, require_one_grid
from jaxretro.forecast.perturbing import draw_perturbations
from jaxretro.forecast.programs import Rollout, count_calls
from jaxretro.forecast.sampling import make_sampling
from jaxretro.forecast.sizing import fitted


def rollout(
    sim: Simulator,
    history: Trajectory,
    steps: int,
    *,
    members: int | None = None,
    key: Key[Array, ""] | None = None,
    noise: PyTree = None,
    perturbation: float | None = None,
    climate: Sequence[Trajectory] | None = None,
    symmetries: bool | Symmetries | Mapping[str, Any] | None = None,
    devices: Sequence[jax.Device] | None = None,
    memory_gb: float | None = None,
) -> Float[Array, "member steps *space channel"]:
    """Forecasts `steps` frames in physical units, at the simulator's time stride and with its channels.

    Solid cells are NaN. It is one compiled program, and composes with `jax.jit`, `jax.vmap` and `jax.grad`.
    A calibrated simulator corrects its members' spread, and by default has the `perturbation` and `symmetries` that it
    was calibrated with.

    Args:
        sim: the simulator.
        history: frames at the data's own rate; those that the simulator needs are taken from the end.
        steps: how many frames to predict.
        members: 1 by default, or as many as `noise` holds. More than one needs a probabilistic simulator,
            a `perturbation` or `symmetries`.
        key: the source of randomness, `jax.random.key(0)` by default. Member k's noise does not depend on `members`.
        noise: replaces the random draws: `sim.draw_noise` stacked over network calls, usually `(call, member, noise)`.
            Draws that it leaves out, such as Walrus's jitter, still come from `key`.
        perturbation: starts each member of a deterministic simulator from a perturbed history. The spread of those is
            this share of the climate's standard deviation; `evaluate` reports the best.
        climate: the trajectories that perturbations are drawn from; by default the dataset's train split.
        symmetries: lets each member draw one of the dataset's symmetries at every network call, and Walrus's jitter
            too. A mapping, as in `dataset.yaml`, declares them here.
        devices: as many of these as divide `members` share them. With `noise`, all members run together on one.
        memory_gb: what it may take on each device; by default, what is free there. It runs as many members and frames
            at once as fit. Under a transformation it takes the simulator's own limits.
    """
    perturbation, symmetries = as_calibrated(sim, members, perturbation, symmetries, noise)
    perturbations = _draw(sim, history, members, key, perturbation, climate)
    forecast = prepare(sim, history, steps, members, key, noise, devices, perturbations, symmetries, perturbation)
    return fitted(forecast, steps, memory_gb)[0].whole(steps)


def stream(
    sim: Simulator,
    history: Trajectory,
    steps: int,
    *,
    members: int | None = None,
    key: Key[Array, ""] | None = None,
    noise: PyTree = None,
    perturbation: float | None = None,
    climate: Sequence[Trajectory] | None = None,
    symmetries: bool | Symmetries | Mapping[str, Any] | None = None,
    chunk: int | None = None,
    devices: Sequence[jax.Device] | None = None,
    perturbations: Float[ArrayLike, "member *space channel"] | None = None,
    memory_gb: float | None = None,
) -> Iterator[Float[Array, "member frame *space channel"]]:
    """Yields the forecast of `rollout` in chunks of frames, in memory that does not grow with `steps`.

    `chunk` is rounded up to whole network calls. By default a chunk holds about 64 MiB, at most 64 frames, and
    less where memory is short.

    `perturbations` are your own, in place of those that `perturbation` draws: each member starts from the history with
    its own added to every frame. They are in the units of `sim.binding.normalise`, where no value is out of a field's
    domain.
    """
    perturbation, symmetries = as_calibrated(sim, members, perturbation, symmetries, noise, perturbations)
    if perturbations is None:
        perturbations = _draw(sim, history, members, key, perturbation, climate)
    elif perturbation:
        raise InputError("give either perturbation, the size of those to draw, or your own perturbations")
    forecast = prepare(sim, history, steps, members, key, noise, devices, perturbations, symmetries, perturbation)
    if members not in (None, forecast.members):
        raise InputError(f"there are {forecast.members} perturbations for {members} members")
    if chunk is not None:
        _require_count("chunk", chunk)
    forecast, chunk = fitted(forecast, steps, memory_gb, streamed=True, chunk=chunk)
    return forecast.chunks(steps, chunk)  # not a generator itself, so that bad arguments are refused at the call


@jax.jit
def first_nonfinite(
    forecast: Float[ArrayLike, "member steps ..."], solid: Bool[ArrayLike, "*space"] | None = None
) -> Int[Array, " member"]:
    """For each member, the first step with a non-finite value outside the `solid` cells, counted from 1; or 0."""
    forecast = forecast if solid is None else in_solid(solid, 0.0, forecast)
    broken = ~jnp.isfinite(jnp.asarray(forecast)).reshape(*np.shape(forecast)[:2], -1).all(axis=2)
    return jnp.where(broken.any(axis=1), broken.argmax(axis=1) + 1, 0)


def prepare(
    sim: Simulator,
    history: Trajectory,
    steps: int,
    members: int | None,
    key: Array | None = None,
    noise: PyTree = None,
    devices: Sequence[jax.Device] | None = None,
    perturbations: ArrayLike | None = None,
    symmetries: bool | Symmetries | Mapping[str, Any] = False,
    amplitude: float = 0.0,
) -> Rollout:
    """Checks the arguments of `stream`, and reads the history. `amplitude` is that of drawn `perturbations`."""
    sim = _bound(sim, history)
    symmetries = parse(bool | Symmetries, symmetries, "symmetries")  # type: ignore[arg-type]
    if symmetries and noise is not None:
        raise InputError("members that sample symmetries draw their own noise; give either noise or symmetries")
    if members is None:
        members = 1 if noise is None else nearest_family(sim).count_members(noise)
    _require_count("steps", steps)
    _require_count("members", members)
    if members > 1 and not sim.is_probabilistic and perturbations is None and not symmetries:
        raise InputError(
            f"a deterministic simulator has one member, not {members}; retrofit it to get an ensemble, "
            "or give it a perturbation or symmetries to sample"
        )
    if noise is not None:
        _check_noise(sim, noise, members, count_calls(sim, steps), has_key=key is not None)
    observation = observe(sim, history, sim.history_length)
    if not isinstance(observation.fields, jax.core.Tracer):
        sim.binding.check_values(np.asarray(observation.fields), history.source)
    if perturbations is not None:
        members = _count_perturbations(sim, np.shape(perturbations), observation.fields.shape[1:])
    if sim.calibration:
        size = 0.0 if perturbations is None else amplitude or None
        sim = sim.with_calibration(sim.calibration_for(history, size, symmetries) if members > 1 else None)
    key = jax.random.key(0) if key is None else key
    sampling = make_sampling(sim, history, observation.conditions, symmetries) if symmetries else None
    devices = None if devices is None else tuple(devices)
    return Rollout(sim, observation, int(members), key, noise, perturbations, devices, sampling)


def as_calibrated(
    sim: Simulator, members: int | None, perturbation: float | None, symmetries: Any, *own_draws: PyTree
) -> tuple[float, Any]:
    """The perturbation and symmetries. An ensemble for which nothing else is asked has those of its calibration."""
    if sim.calibration and members not in (None, 1) and all(x is None for x in (perturbation, symmetries, *own_draws)):
        return sim.calibration.perturbation, sim.calibration.symmetries
    return perturbation or 0.0, False if symmetries is None else symmetries


def _bound(sim: Simulator, history: Trajectory) -> Simulator:
    if not isinstance(history, Trajectory):
        raise TypeError(f"history must be a Trajectory, not {type(history).__name__}; wrap it: Trajectory(array, ...)")
    require_forecasts(sim)
    return sim.bind(history)


def _draw(
    sim: Simulator,
    history: Trajectory,
    members: int | None,
    key: Array | None,
    amplitude: float,
    climate: Sequence[Trajectory] | None,
) -> Float[Array, "member *space channel"] | None:
    if not 0 <= amplitude < math.inf:
        raise InputError(f"perturbation must be a finite number of at least 0; got {amplitude}")
    if not amplitude:
        return None
    sim, members = _bound(sim, history), 1 if members is None else members
    _require_count("members", members)
    if is_traced(key):
        raise InputError(
            "perturbations are read from the climate's frames, which cannot be done under a transformation"
        )
    if not (climate := history.dataset.split("train") if climate is None else climate):
        raise InputError(
            f"{history.source} has no train split to draw perturbations from; give the data `splits` in its "
            "dataset.yaml, or in Python pass trajectories as climate="
        )
    climate = list(climate)
    require_one_grid([sim.binding.regrid(each) for each in (history, *climate)])
    key = jax.random.key(0) if key is None else key
    return draw_perturbations(sim.binding, Spans(climate, 1), members, amplitude, key)


def require_forecasts(sim: Simulator) -> None:
    if not sim.frames_per_call:
        raise InputError(
            "an autoencoder makes no forecasts; train a latent model on it, with `jaxretro train` and autoencoder="
        )


def _count_perturbations(sim: Simulator, shape: tuple[int, ...], frame_shape: tuple[int, ...]) -> int:
    if sim.is_probabilistic:
        raise InputError("perturbations are for a deterministic simulator; this one draws its own members")
    if shape[1:] != frame_shape or not shape[0]:
        raise InputError(f"perturbations must be one frame of shape {frame_shape} for each member; got {shape}")
    return shape[0]


def _require_count(name: str, value: Any) -> None:
    if not isinstance(value, int | np.integer) or value < 1:
        raise InputError(f"{name} must be a whole number of at least 1; got {value!r}")


def _check_noise(sim: Simulator, noise: PyTree, members: int, calls: int, has_key: bool) -> None:
    if any(np.shape(draws)[:1] < (calls,) for draws in jax.tree.leaves(noise)):
        raise InputError(f"noise must have a first axis of {calls} network calls; got {jax.tree.map(np.shape, noise)}")
    given = jax.tree.map(lambda draws: jax.ShapeDtypeStruct(draws.shape[1:], draws.dtype), noise)
    drawn = jax.eval_shape(lambda: sim.draw_noise(jax.random.key(0), members))
    jax.eval_shape(partial(nearest_family(sim).replace_draws, sim), drawn, given)
    if has_key and len(jax.tree.leaves(given)) == len(jax.tree.leaves(drawn)):
        raise InputError("give either key or noise, not both")
