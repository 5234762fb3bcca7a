"""Convolutions of three taps with half the multiplications: Winograd's F(4, 3) along the first space axis.

cuDNN does the like by itself; XLA's CPU backend does not. One axis, unlike two, keeps the transforms to sums of whole
rows, and the error near float32's own.
"""

from collections.abc import Callable, Sequence
from functools import reduce

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

#: Output rows that one set of six products gives.
TILE = 4

# Lavin and Gray (2016), for the points 0, 1, -1, 2, -2 and infinity.
_INPUT = np.array(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
_KERNEL = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
_OUTPUT = np.array([[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]])


def convolve(
    padded: Float[Array, "batch rows *space inputs"],
    kernel: Float[Array, "3 *taps inputs outputs"],
    along_others: Callable[[Array, Array], Array],
) -> Float[Array, "batch rows-2 *others outputs"]:
    """`along_others(x, kernel)` convolves the remaining axes of `(row, *space, inputs)`."""
    tiles = (padded.shape[1] - 2) // TILE
    rows = _combine(_INPUT, [padded[:, first : first + TILE * (tiles - 1) + 1 : TILE] for first in range(6)])
    taps = _combine(_KERNEL, list(kernel))
    products = [along_others(x.reshape(-1, *x.shape[2:]), tap) for x, tap in zip(rows, taps, strict=True)]
    outputs = jnp.stack(_combine(_OUTPUT, products), axis=1)
    return outputs.reshape(len(padded), -1, *outputs.shape[2:])


def _combine(matrix: np.ndarray, terms: Sequence[Array]) -> list[Array]:
    return [
        reduce(jnp.add, (weight * term for weight, term in zip(row, terms, strict=True) if weight))
        for row in matrix.tolist()
    ]
