"""Moving cells of a grid into channels and back. Within a patch the old channel is slowest."""

from einops import rearrange
from jaxtyping import Array, Float


def fold(x: Float[Array, "batch ... channel"], patch: tuple[int, ...]) -> Float[Array, "batch ... folded"]:
    fine, coarse, sizes = _layouts(patch)
    return rearrange(x, f"{fine} -> {coarse}", **sizes)


def unfold(x: Float[Array, "batch ... folded"], patch: tuple[int, ...]) -> Float[Array, "batch ... channel"]:
    fine, coarse, sizes = _layouts(patch)
    return rearrange(x, f"{coarse} -> {fine}", **sizes)


def _layouts(patch: tuple[int, ...]) -> tuple[str, str, dict[str, int]]:
    sizes = {f"d{axis}": size for axis, size in enumerate(patch)}
    cells = [f"n{axis}" for axis in range(len(patch))]
    fine = " ".join(f"({cell} {offset})" for cell, offset in zip(cells, sizes, strict=True))
    return f"batch {fine} channel", f"batch {' '.join(cells)} (channel {' '.join(sizes)})", sizes
