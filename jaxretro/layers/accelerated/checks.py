"""An accelerated path is taken on a device only after it has matched the plain one there, and has not been slower."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxretro._util.devices import ABSENT, default_device

log = logging.getLogger(__name__)

Path = Callable[..., list[Array]]

#: Relative L2 error. Rounding to bfloat16 gives a few thousandths.
TOLERANCE = 0.03
_REPEATS = 10
# Timings closer than this are a tie, which keeps the choice the same from run to run.
_SLOWER_BY, _JITTER_SECONDS = 1.1, 2e-5

#: By the path's name and the kind of device.
VERDICTS: dict[tuple[str, str], bool] = {}
_lock = threading.Lock()


def trusted(name: str, fast: Path, plain: Path, shapes: Sequence[jax.ShapeDtypeStruct]) -> bool:
    """Whether to take `fast`. The first call with each `name` compares the two on random arrays of these `shapes`."""
    device = default_device()
    if not _can_try(device):
        return True
    with _lock:
        if (key := (name, device.device_kind)) not in VERDICTS:
            # We are inside a trace, and a new thread is not.
            with ThreadPoolExecutor(1) as thread:
                fault = thread.submit(_find_fault, name, fast, plain, shapes, device).result()
            if fault:
                log.warning("On %s, %s is left out: it %s", device.device_kind, name, fault)
            VERDICTS[key] = fault is None
        return VERDICTS[key]


def _can_try(device: jax.Device) -> bool:
    """A dry run only compiles, and a CPU interprets kernels for the tests alone."""
    return ABSENT.value is None and device.platform != "cpu"


def _find_fault(
    name: str, fast: Path, plain: Path, shapes: Sequence[jax.ShapeDtypeStruct], device: jax.Device
) -> str | None:
    """What is wrong with `fast`, in its values, its gradients or its speed. It may pad and narrow its results."""
    try:
        with jax.default_device(device):
            stored = jax.eval_shape(fast, *shapes)
            arrays, cotangents = _random(shapes), _random(stored)
            ours, seconds = _both_passes(fast, arrays, cotangents)
            expected, plain_seconds = _both_passes(lambda *x: list(map(_like, plain(*x), stored)), arrays, cotangents)
    except Exception as failure:  # Pallas, Triton, cuDNN and XLA each fail in their own way
        return f"fails with {type(failure).__name__}: {' '.join(str(failure).split())[:200]}"
    errors = {kind: _error(*pair) for kind, *pair in zip(("values", "gradients"), ours, expected, strict=True)}
    log.debug("%s: errors %s, in %.3g s against %.3g s", name, errors, seconds, plain_seconds)
    for kind, error in errors.items():
        if not error <= TOLERANCE:
            return f"differs from the plain path by {error:.2g} in its {kind}"
    # Several processes must compile one program, and their clocks could disagree.
    if jax.process_count() == 1 and seconds > _SLOWER_BY * plain_seconds + _JITTER_SECONDS:
        return f"takes {seconds / plain_seconds:.2g} times as long as the plain path"
    return None


def _random(shapes: Sequence[Any]) -> list[Array]:
    rng = np.random.default_rng(0)
    draws = (
        rng.standard_normal(x.shape, np.float32) if _is_float(x) else rng.integers(2**31, size=x.shape) for x in shapes
    )
    return [jnp.asarray(values.astype(like.dtype)) for values, like in zip(draws, shapes, strict=True)]


def _is_float(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)


def _like(x: Array, stored: Any) -> Array:
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, stored.shape[-1] - x.shape[-1])]).astype(stored.dtype)


def _both_passes(path: Path, arrays: list[Array], cotangents: list[Array]) -> tuple[list[list[np.ndarray]], float]:
    """As two programs, since in a network they lie far apart and cannot share a pass over memory."""

    def backward(arrays: list[Array], cotangents: list[Array]) -> list[Array]:
        def of_floats(*floats: Array) -> list[Array]:
            varied = iter(floats)
            return path(*(next(varied) if _is_float(x) else x for x in arrays))

        return list(jax.vjp(of_floats, *filter(_is_float, arrays))[1](cotangents))

    results, seconds = [], 0.0
    for program, arguments in [(jax.jit(path), arrays), (jax.jit(backward), (arrays, cotangents))]:
        results.append(jax.device_get(program(*arguments)))
        seconds += min(_seconds(program, arguments) for _ in range(_REPEATS))
    return results, seconds


def _seconds(program: Callable[..., Any], arguments: Sequence[Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(program(*arguments))
    return time.perf_counter() - start


def _error(ours: list[Any], expected: list[Any]) -> float:
    sizes = np.array([np.linalg.norm(x.astype(np.float32)) for x in expected])
    errors = [np.linalg.norm(x.astype(np.float32) - y.astype(np.float32)) for x, y in zip(ours, expected, strict=True)]
    # Some are zero but for rounding, such as the gradient of the keys' bias.
    return float(np.max(errors / np.maximum(sizes, 1e-3 * np.linalg.norm(sizes))))
