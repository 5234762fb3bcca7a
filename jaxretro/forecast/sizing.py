"""How many members and frames a forecast takes at once."""

import dataclasses
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxretro._util.compilation import is_traced
from jaxretro._util.devices import ABSENT, tracing_for
from jaxretro._util.memory import Choice, Fit, Program, Settings, fit, memory_limit, resident_bytes
from jaxretro.core.members import largest_divisor
from jaxretro.core.tuning import set_limits
from jaxretro.forecast.programs import Rollout, count_calls
from jaxretro.layers.chunks import default_frame_chunk

log = logging.getLogger(__name__)

# The default size of a streamed chunk, in float32 values over all members: 64 MiB.
_CHUNK_VALUES = 2**24
_CHUNK_FRAMES = 64
_KEPT_PLANS = 256

_plans: dict[Any, Settings] = {}


def default_chunk(members: int, frame_shape: tuple[int, ...]) -> int:
    return min(max(_CHUNK_VALUES // (members * math.prod(frame_shape)), 1), _CHUNK_FRAMES)


def fitted(
    forecast: Rollout, steps: int, memory_gb: float | None, streamed: bool = False, chunk: int | None = None
) -> tuple[Rollout, int]:
    """The forecast with limits that fit, and the frames in each of its chunks. One like it is planned only once."""
    arrays, tree = jax.tree.flatten(
        (forecast.sim, forecast.history, forecast.key, forecast.noise, forecast.perturbations, forecast.sampling)
    )
    if is_traced(arrays):
        settings = _choices(forecast, steps, streamed, chunk)[0].settings
    else:
        sizes = forecast.members, steps, streamed, chunk, *(getattr(array, "shape", ()) for array in arrays)
        key = tree, sizes, tuple(forecast.used_devices), memory_gb, ABSENT.value
        if (known := _plans.get(key)) is None:
            found = fit_forecast(forecast, steps, memory_gb, streamed, chunk)
            log.info("%s", found)
            if len(_plans) >= _KEPT_PLANS:
                _plans.clear()
            known = _plans[key] = found.settings
        settings = known
    return limited(forecast, settings), settings["chunk"]


def fit_forecast(
    forecast: Rollout, steps: int, memory_gb: float | None, streamed: bool, chunk: int | None = None
) -> Fit:
    def trace(settings: Settings) -> list[Program]:
        tried = limited(forecast, settings)
        return tried.trace_chunk(min(settings["chunk"], steps)) if streamed else tried.trace_whole(steps)

    devices = forecast.used_devices
    limit = memory_limit(devices, memory_gb, resident_bytes(forecast.sim, devices[0]))
    advice = remedies(memory_gb) if streamed else f"use stream, or {remedies(memory_gb)}"
    return fit(_choices(forecast, steps, streamed, chunk), trace, limit, advice)


def remedies(memory_gb: float | None) -> str:
    return f"{'raise memory_gb, or ' * bool(memory_gb)}take fewer members, mixed precision or a larger device"


def limited(forecast: Rollout, settings: Settings) -> Rollout:
    """Its simulator's own limits stand."""
    sim, all_at_once = forecast.sim, settings["member_chunk"] >= forecast.members
    limits = dataclasses.replace(
        sim.limits,
        member_chunk=sim.limits.member_chunk or (None if all_at_once else settings["member_chunk"]),
        frame_chunk=sim.limits.frame_chunk or settings["frame_chunk"],
    )
    return forecast if limits == sim.limits else dataclasses.replace(forecast, sim=set_limits(sim, limits))


def halvings(forecasts: Sequence[Rollout], chunk_at: Callable[[float], int]) -> list[Choice]:
    """All at once, then half as many members and frames, and so on. That adds no work, and only leaves a device idler.

    `chunk_at(share)` gives the frames in a chunk that is cut to this share.
    """
    members = max(each.members // len(each.used_devices) for each in forecasts)
    with tracing_for(forecasts[0].used_devices[0]):
        frames = min(default_frame_chunk(math.prod(each.history.fields.shape[1:-1])) for each in forecasts)
    frames = min(frames, members * chunk_at(1))
    given = [each.sim.limits for each in forecasts]
    own = {key: _shared([getattr(each, key) for each in given]) for key in ("member_chunk", "frame_chunk")}
    choices: list[Choice] = []
    for share in (0.5**power for power in range(math.ceil(math.log2(max(members, frames, chunk_at(1)))) + 1)):
        settings = {
            "member_chunk": own["member_chunk"] or largest_divisor(members, math.ceil(share * members)),
            "frame_chunk": own["frame_chunk"] or (math.ceil(share * frames) if share < 1 else None),
            "chunk": chunk_at(share),
        }
        if not choices or settings != choices[-1].settings:
            choices.append(Choice(settings, size=share))
    return choices


def _shared(values: list[int | None]) -> int | None:
    return values[0] if len(set(values)) == 1 else None


def _choices(forecast: Rollout, steps: int, streamed: bool, chunk: int | None) -> list[Choice]:
    sim, usual = forecast.sim, min(default_chunk(forecast.members, forecast.history.fields.shape[1:]), steps)

    def chunk_at(share: float) -> int:
        return count_calls(sim, chunk or math.ceil(share * usual)) * sim.frames_per_call if streamed else steps

    return halvings([forecast], chunk_at)
