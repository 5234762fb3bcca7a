"""Keeping a few small frames of one trajectory for the report's pictures, however long and large it is."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxretro.evaluation.measures import Chunk
from jaxretro.evaluation.plan import EvaluationPlan
from jaxretro.scores.grid import Weights

MOST_FRAMES = 24
MOST_FIELDS = 8
_MOST_POINTS, _MOST_VALUES, _LONGEST_SIDE = 2**14, 2**16, 512

#: Frames by what they show, such as "member 1". Each is a line or a plane.
Views = dict[str, Float[np.ndarray, "frame *plane channel"]]


class Film:
    """The truth and every row's first forecast, at `leads`."""

    def __init__(self, plan: EvaluationPlan) -> None:
        self._steps = np.linspace(0, plan.lengths[0] - 1, min(plan.lengths[0], MOST_FRAMES)).round().astype(int)
        self.leads: list[int] = plan.leads[self._steps].tolist()
        self.fields = plan.binding.names[:MOST_FIELDS]
        self.chunks: list[dict[str, Any]] = []

    @property
    def truth(self) -> Float[np.ndarray, "frame *plane channel"]:
        return _joined([chunk["truth"] for chunk in self.chunks])["forecast"]

    def forecast(self, row: str) -> Views:
        return _joined([chunk["forecasts"][row] for chunk in self.chunks])

    def wants(self, part: range) -> bool:
        return any(step in part for step in self._steps.tolist())

    def add(self, part: range, truth: Views, forecasts: Mapping[str, Views]) -> None:
        """Takes `shoot` of each, for the chunk that holds the steps in `part`."""
        kept = [step - part.start for step in self._steps.tolist() if step in part]
        self.chunks.append(jax.tree.map(lambda frames: frames[kept], {"truth": truth, "forecasts": forecasts}))


@jax.jit
def shoot(chunk: Chunk, weights: Weights = None) -> dict[str, Float[Array, "frame *plane channel"]]:
    """Two members and the mean, on the middle slice of a third axis. Solid cells are NaN."""
    if weights is not None:
        chunk = jnp.where(jnp.asarray(weights)[None, None, ..., None] > 0, chunk, jnp.nan)
    chunk = (chunk[..., chunk.shape[-2] // 2, :] if chunk.ndim == 6 else chunk)[..., :MOST_FIELDS]
    *plane, fields = chunk.shape[2:]
    points = min(_MOST_POINTS, _MOST_VALUES // fields)
    every = math.ceil(max((math.prod(plane) / points) ** (1 / len(plane)), max(plane) / _LONGEST_SIDE))
    # Every so many points, and not their mean, which would make a rough forecast look smooth.
    chunk = chunk[:, :, *(slice(None, None, every) for _ in plane)]
    if len(chunk) == 1:
        return {"forecast": chunk[0]}
    return {"member 1": chunk[0], "member 2": chunk[1], "members' mean": jnp.mean(chunk, axis=0)}


def _joined(chunks: list[Views]) -> Views:
    return jax.tree.map(lambda *frames: np.concatenate(frames), *chunks)
