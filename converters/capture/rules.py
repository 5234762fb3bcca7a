"""PyTorch's entrywise operations and reductions, in terms of ours.

A rule takes all of an ATen operation's arguments but those for types and devices. Its result is then cast and reshaped
to what PyTorch's has, so no rule need drop an axis of one.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from jaxretro.converters.capture.builder import Unsupported, Value, cast, emit, lifted, reshape


def axes_of(x: Any, dims: int | Sequence[int] | None) -> tuple[int, ...]:
    """None or no `dims` mean all."""
    dims = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    return tuple(dim % x.ndim for dim in dims) if x.ndim else ()


def scaled(x: Any, factor: Any) -> Any:
    return x if factor == 1 else x * factor if isinstance(x, int | float | complex) else emit("multiply", x, factor)


def sliced(x: Any, dim: int = 0, start: int | None = None, stop: int | None = None, step: int = 1) -> Value:
    kept = range(x.shape[dim])[start:stop:step]
    if len(kept) == x.shape[dim]:
        return lifted(x)
    return emit("slice", x, dim % x.ndim, kept.start, max(kept.stop, kept.start), step)


def mean(x: Any, dims: Any = None, keepdim: bool = False) -> Value:
    axes = axes_of(x, dims)
    return scaled(emit("sum", x, axes), 1 / math.prod(x.shape[axis] for axis in axes))


def _reduction(op: str) -> Callable[..., Value]:
    return lambda x, dims=None, keepdim=False: emit(op, x, axes_of(x, dims))


def _squares(x: Value) -> Value:
    return emit("power", emit("abs", x) if x.type.dtype == "complex64" else x, 2)


def _variance(x: Value, dims: Any, correction: float | None, keepdim: bool) -> Value:
    axes = axes_of(x, dims)
    count = math.prod(x.shape[axis] for axis in axes) - (1 if correction is None else correction)
    return emit("divide", emit("sum", _squares(emit("subtract", x, mean(x, axes))), axes), count)


def _norm(x: Value, order: float, dims: Any, keepdim: bool) -> Value:
    axes = axes_of(x, dims)
    if order == 2:
        return emit("root", emit("sum", _squares(x), axes))
    if math.isinf(order):
        return emit("max" if order > 0 else "min", emit("abs", x), axes)
    if order == 0:
        return emit("sum", emit("not_equal", x, 0), axes)
    return _power(emit("sum", _power(emit("abs", x), order), axes), 1 / order)


def _power(x: Any, exponent: Any) -> Value:
    return emit("power", x, int(exponent) if isinstance(exponent, float) and exponent.is_integer() else exponent)


def _divide(x: Any, y: Any, rounding: str | None = None) -> Value:
    quotient = emit("floor_divide" if rounding == "floor" else "divide", x, y)
    return emit("trunc", quotient) if rounding == "trunc" else quotient


def _clamp(x: Any, low: Any = None, high: Any = None, beyond: tuple[str, str] = ("less", "greater")) -> Value:
    """A value on a limit keeps its whole gradient."""
    for limit, test in zip((low, high), beyond, strict=True):
        x = x if limit is None else emit("where", emit(test, x, limit), limit, x)
    return x


def _logical(op: str) -> Callable[..., Value]:
    def rule(*operands: Any) -> Value:
        if any(isinstance(each, Value) and each.type.dtype != "bool" for each in operands):
            raise Unsupported("on integers")
        return emit(op, *operands)

    return rule


def _distances(x: Any, y: Any, order: float, mode: Any) -> Value:
    pairs = reshape(x, [*x.shape[:-1], 1, x.shape[-1]]), reshape(y, [*y.shape[:-2], 1, *y.shape[-2:]])
    return _norm(emit("subtract", *pairs), order, -1, False)


def _as_pairs(x: Value) -> Value:
    return emit("concatenate", [reshape(emit(part, x), [*x.shape, 1]) for part in ("real", "imag")], x.ndim)


_SAME_NAME = """abs acos acosh angle asin asinh atan atan2 atanh ceil complex cos cosh erf erfc exp expm1 floor
    floor_divide fmod isinf isnan log log10 log1p log2 logical_and logical_not logical_or logical_xor maximum minimum
    relu remainder rsqrt sigmoid sign sin sinh sqrt tan tanh trunc where"""
_RENAMED = {
    "_conj": "conj",
    "_conj_physical": "conj",
    "_neg_view": "negative",
    "conj_physical": "conj",
    "detach": "stop_gradient",
    "eq": "equal",
    "ge": "greater_equal",
    "gt": "greater",
    "le": "less_equal",
    "lt": "less",
    "mul": "multiply",
    "ne": "not_equal",
    "neg": "negative",
    "round.default": "round",
}
_ONLY_TYPE = "_to_copy _unsafe_view alias clone convert_element_type squeeze unsqueeze view.default"

#: By an operation's name, or by that and its overload.
RULES: dict[str, Callable[..., Any]] = {
    **{name: partial(emit, name) for name in _SAME_NAME.split()},
    **{name: partial(emit, ours) for name, ours in _RENAMED.items()},
    **{name: lambda x, *_: x for name in _ONLY_TYPE.split()},
    **{f"bitwise_{name}": _logical(f"logical_{name}") for name in ("and", "not", "or", "xor")},
    "add": lambda x, y, alpha: emit("add", x, scaled(y, alpha)),
    "sub": lambda x, y, alpha: emit("subtract", x, scaled(y, alpha)),
    "div": _divide,
    "pow": _power,
    "reciprocal": lambda x: emit("divide", 1.0, x),
    "exp2": partial(emit, "power", 2.0),
    "hypot": lambda x, y: emit("root", emit("add", _power(x, 2), _power(y, 2))),
    "clamp": _clamp,
    "hardtanh": partial(_clamp, beyond=("less_equal", "greater_equal")),
    "gelu": lambda x, approximate: emit("gelu_tanh" if approximate == "tanh" else "gelu", x),
    "polar": lambda size, angle: emit("complex", *(emit("multiply", size, emit(f, angle)) for f in ("cos", "sin"))),
    "view_as_real": _as_pairs,
    "view_as_complex": lambda x: emit("complex", sliced(x, -1, 0, 1), sliced(x, -1, 1, 2)),
    # Reductions
    "sum": _reduction("sum"),
    "prod": _reduction("prod"),
    "amax": _reduction("max"),
    "amin": _reduction("min"),
    "max.default": _reduction("max"),
    "min.default": _reduction("min"),
    "any": lambda x, dims=None, keepdim=False: emit("max", cast(x, "bool"), axes_of(x, dims)),
    "mean": mean,
    "var.correction": _variance,
    "var_mean.correction": lambda x, dims, *rest: [_variance(x, dims, *rest), mean(x, dims)],
    "std.correction": lambda *arguments: emit("root", _variance(*arguments)),
    "linalg_vector_norm": _norm,
    "_cdist_forward": _distances,
    "cumsum": lambda x, dim: emit("cumsum", x, dim % x.ndim),
    "cumprod": lambda x, dim: emit("cumprod", x, dim % x.ndim),
    "_softmax": lambda x, dim, _: emit("softmax", x, dim % x.ndim),
    "_log_softmax": lambda x, dim, _: emit("log_softmax", x, dim % x.ndim),
}
