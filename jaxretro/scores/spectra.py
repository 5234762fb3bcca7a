"""Isotropic power spectra, in the bins of Lola's evaluation."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jaxtyping import Array, ArrayLike, Float

from jaxretro.scores.grid import Weights, counted, grid_axes, member_sum, per_frame, plain_mean, unit_of, without_offset
from jaxretro.scores.metrics import Forecast

_NYQUIST = 0.5


def wavenumbers(grid: tuple[int, ...]) -> Float[np.ndarray, " bin"]:
    """The bins' upper edges, in cycles per cell. They are even, and reach the corner of the Fourier grid."""
    sizes = [size for size in grid if size > 1] or [2]
    bins = math.isqrt(len(sizes) * min(sizes) ** 2) // 2
    return np.linspace(0, math.hypot(*(size // 2 / size for size in sizes)), bins + 1)[1:]


def amplitude_spectrum(forecast: Forecast, weights: Weights = None) -> Float[Array, "time channel bin"]:
    """The root of the power spectrum, which itself may be beyond float32.

    It is the mean of the members' own powers, and not the power of their mean, which is smoother than any of them.
    A mode's power is |FFT|^2 over the number of points, and a bin holds the mean of its modes. None has k = 0.
    Cells of weight 0 take the mean of the others and are not counted as points. Other weights play no part.
    """
    forecast = jnp.asarray(forecast, jnp.float32)
    grid, fluid = forecast.shape[2:-1], None if weights is None else jnp.asarray(weights) > 0
    unit = unit_of(member_sum(lambda member: abs(without_offset(member, fluid)), forecast))

    def mode_power(member: Array) -> Array:
        member = without_offset(member, fluid) / unit
        if fluid is not None:
            mean = jnp.expand_dims(plain_mean(member, fluid), grid_axes(member))
            member = counted(member - mean, fluid) / jnp.sqrt(fluid.mean())
        modes = jnp.fft.rfftn(jnp.moveaxis(member, -1, 1), axes=range(2, member.ndim))
        return modes.real**2 + modes.imag**2

    power = rearrange(member_sum(mode_power, forecast) / len(forecast), "time channel ... -> (...) time channel")
    bins, parts = _binning(grid)
    binned = jax.ops.segment_sum(power * parts[:, None, None], bins, len(wavenumbers(grid)) + 1)
    return per_frame(unit)[..., None] * jnp.sqrt(jnp.moveaxis(binned[1:], 0, -1))


def spectral_error(
    spectrum: Float[np.ndarray, "*shape bin"],
    true_spectrum: Float[np.ndarray, "*shape bin"],
    edges: Float[np.ndarray, " bin"],
    floor: Float[ArrayLike, "..."],
) -> Float[np.ndarray, "*shape"]:
    """The RMS of log10(power / true power) over the bins up to the Nyquist wavenumber: 1 is a factor of ten.

    `floor` is added to both powers, so that scales which hold next to nothing do not decide the error.
    """
    resolved, floor = edges <= max(_NYQUIST, edges[0]), np.asarray(floor)[..., None]
    decades = np.log10(spectrum[..., resolved] + floor) - np.log10(true_spectrum[..., resolved] + floor)
    return np.sqrt((decades**2).mean(axis=-1))


def _binning(grid: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """For each mode of a real FFT, its bin counted from 1, and its weight in that bin's mean."""
    frequencies = np.meshgrid(*map(np.fft.fftfreq, grid[:-1]), np.fft.rfftfreq(grid[-1]), indexing="ij")
    # A mode on an edge belongs to the bin below, however it was rounded.
    radii = np.linalg.norm(frequencies, axis=0).ravel() * (1 - 1e-9)
    bins = np.searchsorted([0, *wavenumbers(grid)], radii)
    # The real FFT leaves out the mirror image of every mode inside its last axis.
    copies = np.where((frequencies[-1] > 0) & ~np.isclose(frequencies[-1], _NYQUIST), 2, 1).ravel()
    return bins, (copies / np.bincount(bins, copies)[bins] / math.prod(grid)).astype(np.float32)
