"""The truth and forecasts of one field as film strips: PNGs of frames in a row, which the page moves or holds still."""

import io
from typing import NamedTuple

import matplotlib as mpl
import numpy as np
from einops import rearrange
from jaxtyping import Bool, Float, UInt8
from PIL import Image

from jaxretro.evaluation.film import Film

_SHADES = 64
_NON_FINITE, _BLANK = _SHADES, _SHADES + 1
_LINE_HEIGHT = 64


class Pictures(NamedTuple):
    """`strips` are by row and view. `aspect` is a frame's width over its height, and `colors` span `low` to `high`."""

    strips: dict[tuple[str, str], bytes]
    aspect: float
    low: float
    high: float
    colors: list[str]


def draw_field(film: Film, channel: int, rows: list[str]) -> Pictures:
    """All on the truth's colour scale. Only the last row shows two members."""
    truth = film.truth[..., channel]
    solid = np.isnan(truth)
    views = {("truth", ""): truth} | {
        (row, "" if view == "forecast" and row != "truth" else view): frames[..., channel]
        for row in rows
        for view, frames in film.forecast(row).items()
        if view != "member 2" or row == rows[-1]
    }
    low, high = np.percentile(truth[~solid] if not solid.all() else 0, [0.5, 99.5]).tolist()
    signed = low < 0 < high and max(-low, high) < 4 * min(-low, high)
    if signed:
        low, high = -max(-low, high), max(-low, high)
    elif low == high:
        low, high = low - max(abs(low), 1), high + max(abs(high), 1)
    colors = mpl.colormaps["RdBu_r" if signed else "viridis"](np.linspace(0, 1, _SHADES))[:, :3]
    palette = np.rint(255 * np.array([*colors, (0.5, 0.5, 0.5), (0.95, 0.96, 0.97)])).astype(np.uint8)
    strips = {
        label: _png(_shades((frames.astype(float) - low) / (high - low), solid), palette)
        for label, frames in views.items()
    }
    aspect = float(np.clip(truth.shape[1] / truth.shape[2], 0.25, 4)) if truth.ndim == 3 else 2.0
    return Pictures(strips, aspect, low, high, [mpl.colors.to_hex(color) for color in colors[:: (_SHADES - 1) // 9]])


def _shades(
    levels: Float[np.ndarray, "frame *plane"], solid: Bool[np.ndarray, "frame *plane"]
) -> UInt8[np.ndarray, "frame x y"]:
    """Palette entries for levels from 0 to 1. A line becomes the area under its graph."""
    finite = np.isfinite(levels)
    levels = np.where(finite, levels.clip(0, 1), 1)
    shades = np.where(finite, np.rint(levels * (_SHADES - 1)), np.where(solid, _BLANK, _NON_FINITE))
    if levels.ndim == 2:
        shades = np.where(np.linspace(-0.05, 1.05, _LINE_HEIGHT) <= levels[..., None], shades[..., None], _BLANK)
    return shades.astype(np.uint8)


def _png(shades: UInt8[np.ndarray, "frame x y"], palette: UInt8[np.ndarray, "shade 3"]) -> bytes:
    image, buffer = Image.fromarray(rearrange(shades[..., ::-1], "frame x y -> y (frame x)")), io.BytesIO()
    image.putpalette(palette.tobytes())
    image.save(buffer, "png")
    return buffer.getvalue()
