"""Holding a module to the calling convention, and its import to the module."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import nn

from jaxretro._util.errors import InputError, listing
from jaxretro.backbones.imported import Imported
from jaxretro.converters.capture.modules import run
from jaxretro.core.weights import with_arrays

Inputs = tuple[torch.Tensor, ...]

#: Of the norm of the result. Rounding in float32 gives about 1e-6.
TOLERANCE = 1e-4
_NEGLIGIBLE = 1e-4
_WRAP = "A module with another signature is wrapped in a few lines, as docs/pytorch.md shows"


def require_convention(module: nn.Module, inputs: Inputs, channels: int, described: str) -> None:
    """`described` says what the channels of the input are."""
    for batch in (2, 1):
        given = tuple(each[:batch] for each in inputs)
        shapes = " and ".join(str(tuple(each.shape)) for each in given)
        try:
            result = run(module, given)
        except InputError:
            raise
        except Exception as error:  # the module's own
            raise InputError(
                f"the module fails on {shapes}, which holds {described}: {type(error).__name__}: {error}. "
                f"Check history=, and choose fields with binding=. {_WRAP}"
            ) from error
        wanted = (batch, channels, *given[0].shape[2:])
        if not isinstance(result, torch.Tensor) or result.shape != wanted or not result.is_floating_point():
            found = (
                f"{tuple(result.shape)} in {result.dtype}"
                if isinstance(result, torch.Tensor)
                else f"a {type(result).__name__}"
            )
            raise InputError(
                f"for {shapes}, the module must give a real tensor of {wanted}, but gives {found}. {_WRAP}"
            )
        if not result.isfinite().all():
            raise InputError(f"the module gives non-finite values for {described}; check its weights, and binding=")


def load_weights(module: nn.Module, arrays: Mapping[str, np.ndarray]) -> None:
    """A buffer of another shape belongs to the new grid, and stays."""
    parameters = dict(module.named_parameters(remove_duplicate=False))
    if wrong := [
        key for key, x in parameters.items() if x.numel() and (key not in arrays or arrays[key].shape != x.shape)
    ]:
        raise InputError(f"the trained simulator has no weights that fit the module's {listing(wrong)}")
    with torch.no_grad():
        for key, tensor in (parameters | dict(module.named_buffers(remove_duplicate=False))).items():
            if key in arrays and arrays[key].shape == tensor.shape:
                tensor.copy_(torch.tensor(arrays[key]))


def require_agreement(sim: Imported, module: nn.Module, inputs: Inputs) -> float:
    """Gives the relative difference. It changes the module's weights."""
    theirs = run(module, inputs).numpy()
    if _difference(run(module, inputs).numpy(), theirs) > TOLERANCE:
        raise InputError("the module gives another result at each call: it keeps state, or draws random numbers")
    alone = np.concatenate([run(module, tuple(each[at : at + 1] for each in inputs)).numpy() for at in range(2)])
    if _difference(alone, theirs) > TOLERANCE:
        raise InputError(
            "the module mixes the samples of a batch, or treats a batch of one apart, so an ensemble's members would "
            "depend on each other. Look for a mean, a norm or attention over axis 0, as without batch_first=True"
        )
    forward, arrays = jax.jit(_forward), [each.numpy() for each in inputs]
    sim = sim.with_precision("highest")
    difference = _difference(forward(sim, *arrays), theirs)
    # Weights that start at zero would hide whole branches, until training wakes them.
    if awake := _wake(sim, module):
        theirs = run(module, inputs).numpy()
        if np.isfinite(theirs).all():
            difference = np.maximum(difference, _difference(forward(with_arrays(sim, awake), *arrays), theirs))
    if not difference <= TOLERANCE:
        raise InputError(
            f"the import differs from PyTorch by {difference:.2g} of the result, where {TOLERANCE:g} is allowed. The "
            "module may compute in another precision than float32, or do something else when it is traced"
        )
    return float(difference)


def _forward(sim: Imported, x: jax.Array, scalars: jax.Array | None = None) -> jax.Array:
    def sample(x: jax.Array, scalars: jax.Array | None) -> jax.Array:
        return sim.network(sim.config.parsed(), x[None], scalars, None)[0]

    with jax.default_matmul_precision("highest"):
        return jnp.moveaxis(jax.vmap(sample)(jnp.moveaxis(x, 1, -1), scalars), -1, 1)


def _wake(sim: Imported, module: nn.Module) -> dict[str, np.ndarray]:
    # Not `get_parameter`: tltorch's attributes give complex views of their parameters.
    arrays, rng, parameters = {}, np.random.default_rng(0), dict(module.named_parameters(remove_duplicate=False))
    for index, weight in enumerate(sim.config.weights):
        if weight.trained and (tensor := parameters[weight.keys[0]].detach()).abs().max() < _NEGLIGIBLE:
            values = np.asarray(
                0.1 * rng.standard_normal(weight.shape) / np.sqrt(np.prod(weight.shape[1:])), weight.dtype
            )
            tensor.copy_(torch.from_numpy(values))
            arrays[sim.weight_name(index)] = values
    return arrays


def _difference(ours: jax.Array | np.ndarray, theirs: np.ndarray) -> float:
    ours, theirs = np.asarray(ours, np.float64), theirs.astype(np.float64)
    return float(np.linalg.norm(ours - theirs) / (np.linalg.norm(theirs) or 1))
