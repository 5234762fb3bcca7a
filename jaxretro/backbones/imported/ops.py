"""The operations that a graph may hold. Checkpoints name them, so none may change its meaning."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxretro.backbones.imported import along, channelwise, convolution, products


class Op(NamedTuple):
    """`kind` says which orders of axes it can take.

    A `pointwise` one takes any. So does one that works `along` the axis or axes in its second argument, and keeps the
    number of axes. A `product` also takes the precision.
    """

    function: Callable[..., Array]
    kind: Literal["pointwise", "along", "product", "other"]


def _broadcasting(function: Callable[..., Array]) -> Callable[..., Array]:
    def apply(*operands: Any) -> Array:
        rank = max(getattr(each, "ndim", 0) for each in operands)
        return function(*(lax.broadcast_to_rank(x, rank) if isinstance(x, jax.Array) else x for x in operands))

    return apply


def _abs(x: Array) -> Array:
    """With PyTorch's slope of 0 at 0."""
    return jnp.abs(x) if jnp.iscomplexobj(x) else x * jnp.sign(x)


def _root(x: Array) -> Array:
    """The square root in a norm, which has slope 0 at 0."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


def _cast(x: Array, dtype: str) -> Array:
    return x != 0 if dtype == "bool" else (x if dtype == "complex64" else x.real).astype(dtype)


def _index(indices: tuple[Array | None, ...]) -> tuple[Any, ...]:
    return tuple(slice(None) if each is None else each for each in indices)


def _put(x: Array, indices: tuple[Array | None, ...], values: Array, accumulate: bool) -> Array:
    place = x.at[_index(indices)]
    return place.add(values) if accumulate else place.set(values)


_AS_IN_NUMPY = """subtract divide floor_divide remainder fmod power negative sign floor ceil round trunc
    exp expm1 log log1p log2 log10 sqrt sin cos tan sinh cosh tanh asin acos atan atan2 asinh acosh atanh
    maximum minimum where equal not_equal less less_equal greater greater_equal isnan isinf
    logical_and logical_or logical_xor logical_not real imag conj angle"""

_POINTWISE: dict[str, Callable[..., Array]] = {name: getattr(jnp, name) for name in _AS_IN_NUMPY.split()} | {
    "abs": _abs,
    "add": channelwise.add,
    "cast": _cast,
    "complex": lax.complex,
    "erf": lax.erf,
    "erfc": lax.erfc,
    "gelu": lambda x: 0.5 * x * (1 + lax.erf(x * 0.5**0.5)),
    "gelu_tanh": lambda x: jax.nn.gelu(x, approximate=True),
    "multiply": channelwise.multiply,
    "relu": jax.nn.relu,
    "root": _root,
    "rsqrt": lax.rsqrt,
    "sigmoid": jax.nn.sigmoid,
    "stop_gradient": lax.stop_gradient,
}
_ALONG: dict[str, Callable[..., Array]] = {
    "argmax": lambda x, axis: jnp.argmax(x, axis, keepdims=True),
    "argsort": lambda x, axis, descending: jnp.argsort(x, axis, descending=descending),
    "average_pool": along.average_pool,
    "concatenate": lambda arrays, axis: jnp.concatenate(arrays, axis),
    "cumprod": lambda x, axis: jnp.cumprod(x, axis),
    "cumsum": lambda x, axis: jnp.cumsum(x, axis),
    "fft": along.fft,
    "flip": lambda x, axes: jnp.flip(x, axes),
    "irfft": along.irfft,
    "log_softmax": lambda x, axis: jax.nn.log_softmax(x, axis),
    "max": lambda x, axes: jnp.max(x, axes, keepdims=True),
    "max_pool": along.max_pool,
    "min": lambda x, axes: jnp.min(x, axes, keepdims=True),
    "modulate": along.modulate,
    "pad": along.pad,
    "prod": lambda x, axes: jnp.prod(x, axes, keepdims=True),
    "repeat": along.repeat,
    "resample": along.resample,
    "rfft": along.rfft,
    "roll": lambda x, axis, shift: jnp.roll(x, shift, axis),
    "slice": lambda x, axis, start, stop, step: lax.slice_in_dim(x, start, stop, step, axis),
    "softmax": lambda x, axis: jax.nn.softmax(x, axis),
    "standardise": along.standardise,
    "sum": channelwise.total,
    "take": lambda x, axis, indices: jnp.take(x, indices.ravel(), axis, mode="wrap"),
    "write": along.write,
}
_PRODUCTS: dict[str, Callable[..., Array]] = {
    "attention": products.attention,
    "convolution": convolution.convolve,
    "einsum": products.einsum,
    "linear": products.linear,
    "matmul": products.matmul,
    "transposed_convolution": convolution.convolve_transposed,
}
_OTHERS: dict[str, Callable[..., Array]] = {
    "expand": lambda x, shape: jnp.broadcast_to(x, shape),
    "full": lambda shape, value, dtype: jnp.full(shape, value, dtype),
    "index": lambda x, indices: x[_index(indices)],
    "permute": lambda x, order: lax.transpose(x, order),
    "put": _put,
    "reshape": lambda x, shape: lax.reshape(x, shape),
}

OPS = (
    {name: Op(_broadcasting(function), "pointwise") for name, function in _POINTWISE.items()}
    | {name: Op(function, "along") for name, function in _ALONG.items()}
    | {name: Op(function, "product") for name, function in _PRODUCTS.items()}
    | {name: Op(function, "other") for name, function in _OTHERS.items()}
)
