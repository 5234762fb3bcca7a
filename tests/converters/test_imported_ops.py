"""Each operation against PyTorch, in value and gradient. A group of cases shares one export and one compilation."""

# ruff: noqa: B008  (each case binds its random arguments as defaults)

import itertools
import math
import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from jaxretro.backbones.imported import ImportedConfig
from jaxretro.backbones.imported.network import Network
from jaxretro.backbones.imported.ops import OPS
from jaxretro.converters.capture.builder import written
from jaxretro.converters.capture.modes import with_partial_transforms
from jaxretro.converters.capture.program import export
from jaxretro.converters.capture.translation import translate
from jaxretro.core.weights import with_arrays

ACTIVATIONS = "relu relu6 gelu silu mish elu selu celu leaky_relu softplus softsign hardswish logsigmoid"
SEED = int(os.environ.get("TEST_SEED", 0))


def sizes(rng, count, low=3, high=6):
    return [rng.randint(low, high) for _ in range(count)]


def entrywise(rng):
    shape = sizes(rng, 3, 2, 3)
    anywhere = "neg sign floor ceil round trunc exp expm1 sin cos sinh cosh tanh atan asinh erf erfc sigmoid square"
    for name in anywhere.split():
        yield name, getattr(torch, name), shape
    for name in ("log", "log1p", "log2", "log10", "sqrt", "rsqrt", "reciprocal", "acosh"):
        yield name, lambda x, f=getattr(torch, name): f(x * x + 1.5), shape
    for name in ("asin", "acos", "atanh", "tan"):
        yield name, lambda x, f=getattr(torch, name): f(x.tanh() / 2), shape
    for name in ACTIVATIONS.split():
        yield name, lambda x, f=getattr(F, name): f(3 * x), shape
    for name in ("mul", "div", "atan2", "maximum", "minimum", "remainder", "fmod"):
        yield name, getattr(torch, name), shape, [shape[1], 1]
    yield "tanh gelu", lambda x: F.gelu(x, approximate="tanh"), shape
    yield "prelu", F.prelu, shape, [shape[1]]
    yield "glu", F.glu, [2, 6]
    yield "alpha", lambda x, y: torch.add(x, y, alpha=2) * torch.sub(1 - x, y, alpha=0.5), shape, shape[1:]
    yield "powers", lambda x, y: x**3 + 2**x + x.exp() ** y + x.exp() ** -0.5, shape, shape
    yield "rounded division", lambda x: x + (4 * x).detach() // 0.7 + x.div(0.3, rounding_mode="trunc"), shape
    yield "kinks", lambda x: sum(f(x - x.detach()) for f in (torch.abs, F.relu, lambda x: x.clamp(0, 1))) + x, shape
    yield "clamp", lambda x, y: x.clamp(min=y) + x.clamp(max=0.2), shape, shape
    yield "masks", lambda x, y: torch.where((x > 0) & ~(y <= x) | (x == y) ^ (y >= 1), x, 2 * y), shape, shape
    yield "masked fill", lambda x: x.masked_fill(x < 0, 2.0) * (x != 0) + x.long() + x.isinf(), shape
    yield "nan_to_num", lambda x: x * torch.nan_to_num(x.detach().log() / (x > 1), 1.0, 2.0, 3.0), shape


def reductions(rng):
    for name in ("sum", "mean", "amax", "amin", "var", "std", "logsumexp", "norm"):
        dims, keep = rng.sample(range(-3, 0), rng.randint(1, 2)), rng.random() < 0.5
        yield name, lambda x, f=getattr(torch, name), d=dims, k=keep: f(x, dim=d, keepdim=k), sizes(rng, 3)
    for name in ("cumsum", "cumprod", "softmax", "log_softmax", "prod"):
        yield name, lambda x, f=getattr(torch, name), d=rng.randrange(-3, 3): f(x, d), sizes(rng, 3)
    yield "of all", lambda x: x.max() + x.min() + x.mean() + x.var(unbiased=False) + (x > 1).any(), sizes(rng, 2)
    yield "with indices", lambda x: x.max(1)[0] + x.min(1)[1] + x.argmax(1), sizes(rng, 3)
    yield "sorting", lambda x: x.sort(1)[0][:, :2] + x.topk(2, 1)[0], sizes(rng, 3)
    yield "std_mean", lambda x: torch.stack(torch.std_mean(x, 1) + torch.var_mean(x, 1)), sizes(rng, 3)
    yield "norms", lambda x: x.norm(1, 0) + x.norm(3, 0) + x.norm(math.inf, 0), sizes(rng, 2)
    yield "distances", lambda x, y: torch.cdist(x, y) + torch.hypot(x[..., :1], y[..., 0].exp2()), [3, 2], [4, 2]
    yield "without a gradient", lambda x: x / torch.no_grad()(torch.std)(x), sizes(rng, 2)
    yield "normalize zeros", lambda x: F.normalize(x * torch.arange(3.0), dim=0, eps=0.1), [4, 3]


def assigned(x, y):
    z = torch.zeros_like(x)
    z[:, 1::2] = x[:, 1::2]
    z[0, :2, -1] = y
    z[..., :2] += x[..., -2:]
    z[-1].mul_(2)
    z[[1, 0], :, [0, 2]] = y[0]
    z[x > 1] = 0.5
    return z


def moves(rng):
    shape, index = sizes(rng, 3), torch.tensor([[2, 0], [0, -1]])
    yield "writes", assigned, shape, [2]
    yield "slices", lambda x: torch.cat([x[1:, ::2, -2:], x[:-1, ::2, :0], x[None, 1:, ::2, 1, None][0]], -1), shape
    yield "pieces", lambda x: x.chunk(2, 1)[1].sum(1) + x.split([1, shape[1] - 1], 1)[0][:, 0] + x.unbind(1)[2], shape
    yield "roll", lambda x: x.roll((1, -7), (0, -1)) + x.roll(3) + x.flip(0, 2), shape
    yield "repeat", lambda x: x.repeat(2, 1, 2, 1).repeat_interleave(2, 1)[:, :1].expand(3, -1, 2, -1, -1), shape
    yield "reshapes", lambda x: x.flatten(1).unflatten(1, (2, 3, -1)).mT.reshape(3, 4, 1, 3, -1).sin(), [6, 4, 3]
    yield "indices", lambda x: x[:, index].sum() * x[index, :, index[0]], shape
    yield "index_select", lambda x: x.index_select(2, index[0]).sum() * F.embedding(index.abs(), x[0]), shape
    mask = torch.rand(shape[:2]) < torch.linspace(1, 0, shape[1])
    yield "constant mask", lambda x: x.index_put((mask,), 2 * x[mask]) * x[..., 0].masked_select(mask).sum(), shape
    yield "gather", lambda x: x.gather(1, index.abs()[None]), shape
    yield "scatter", lambda x, y: x.scatter_add(1, index.abs(), y).scatter(0, index[:1], 1.5), shape[:2], [2, 2]
    yield "index_add", lambda x, y: x.index_add(0, index[:, 1].abs(), y), [3, 2], [2, 2]
    yield "unfold", lambda x: x.unfold(1, 2, 2).sum() * x.diagonal(1, 0, 2).tril(), shape
    yield "as_strided", lambda x: x.contiguous().mT.as_strided((2, 3), (1, 2), 1), [3, 4]
    yield "im2col", lambda x: F.fold(F.unfold(x, 3, padding=1, stride=2).sin(), (5, 4), 3, 1, 1, 2), [1, 2, 5, 4]
    yield "shuffles", lambda x: F.pixel_unshuffle(F.channel_shuffle(F.pixel_shuffle(x, 2), 2), 3), [1, 16, 3, 3]
    for axes in (1, 2, 3):
        for mode in ("constant", "reflect", "replicate", "circular"):
            amounts = sizes(rng, 2 * axes, 0 if mode == "circular" else -1, 2)
            value = 0.5 if mode == "constant" else None
            yield (
                f"pad {mode} {amounts}",
                lambda x, a=(amounts, mode, value): F.pad(x, *a),
                [1, 2, *sizes(rng, axes, 4)],
            )


def convolutions(rng):
    for axes in (1, 2, 3):
        plain, transposed = getattr(F, f"conv{axes}d"), getattr(F, f"conv_transpose{axes}d")
        for groups, width in ((1, 3), (2, 2), (3, 1)):
            taps, stride, dilation = sizes(rng, axes, 1, 3), sizes(rng, axes, 1, 2), sizes(rng, axes, 1, 2)
            padding, x = [rng.randrange(tap) for tap in taps], [1, groups * width, *sizes(rng, axes, 5)]
            a = stride, padding, dilation, groups
            yield f"conv {taps} {a}", lambda *x, f=plain, a=a: f(*x, *a), x, [groups * width, width, *taps], [x[1]]
            if axes == groups:
                a = stride, padding, [rng.randrange(step) for step in stride], groups, dilation
                yield f"transposed {a}", lambda *x, f=transposed, a=a: f(*x, None, *a), x, [x[1], 2, *taps]
        taps, x = sizes(rng, axes, 1, 3), [2, 3, *sizes(rng, axes)]
        yield f"patches {taps}", lambda *x, f=plain, s=taps: f(*x, stride=s), x, [2, 3, *taps]
        yield f"from patches {taps}", lambda *x, f=transposed, s=taps: f(*x, stride=s), x, [3, 2, *taps], [2]
    yield "same", lambda *x: F.conv2d(*x, padding="same"), [1, 2, 5, 4], [3, 2, 4, 3]
    yield "depthwise", lambda *x: F.conv2d(*x, padding=2, groups=3), [2, 3, 6, 4], [3, 1, 5, 5]
    for axes, side in ((1, 512), (2, 24), (3, 7)):  # enough points for a CPU's own gradient
        taps, a = sizes(rng, axes, 2, 3), (1, sizes(rng, axes, 0, 3), sizes(rng, axes, 1, 2))
        for groups in (1, 2):
            x, kernel, f = [1, 2, *[side] * axes], [2, 2 // groups, *taps], getattr(F, f"conv{axes}d")
            yield f"large {kernel} {a}", lambda *x, f=f, a=(*a, groups): f(*x, *a), x, kernel, [2]
    yield "large 1x1", lambda x, k, scale: scale * F.conv2d(x, k), [1, 2, 32, 16], [3, 2, 1, 1], [3, 1, 1]
    yield "multiplier", lambda *x: F.conv2d(*x, groups=2), [1, 2, 5, 4], [6, 1, 3, 3]


def windows(rng):
    for axes in (1, 2, 3):
        x, taps = [1, 2, *sizes(rng, axes, 6, 8)], sizes(rng, axes, 2, 3)
        common = taps, sizes(rng, axes, 1, 3), sizes(rng, axes, 0, 1)
        ceil, flag = rng.random() < 0.5, rng.random() < 0.5
        for name, a in (
            ("max_pool", (*common, sizes(rng, axes, 1, 2), ceil)),
            ("avg_pool", (*common, ceil, flag)),
            ("adaptive_avg_pool", (sizes(rng, axes, 1, 4),)),
            ("adaptive_max_pool", (sizes(rng, axes, 1, 3),)),
        ):
            yield f"{name} {x} {a}", lambda x, f=getattr(F, f"{name}{axes}d"), a=a: f(x, *a), x
        x, linear = [1, 2, *sizes(rng, axes)], ("linear", "bilinear", "trilinear")[axes - 1]
        for options in (
            {"mode": "nearest", "scale_factor": rng.choice([2, 1.7])},
            {"mode": rng.choice(["nearest-exact", "area"]), "size": sizes(rng, axes, 2, 9)},
            {"mode": linear, "align_corners": flag, "scale_factor": rng.choice([2, 0.8, 1.5])},
        ):
            yield f"interpolate {x} {options}", lambda x, o=options: F.interpolate(x, **o), x
    x = [1, 2, 8, 6]
    yield "halving", lambda x: F.avg_pool2d(x, 2) + F.avg_pool2d(x, 2, divisor_override=3), x
    yield "ties", lambda x: F.max_pool2d(x - x.detach() + x.detach().round(), 2), x
    yield "doubling", lambda x: F.interpolate(x, scale_factor=2), x
    yield "bicubic", lambda x: F.interpolate(x, (11, 5), mode="bicubic"), x
    yield "antialias", lambda x: F.interpolate(x, (3, 4), mode="bilinear", antialias=True), x
    yield "grid_sample", lambda x, at: F.grid_sample(x, at.tanh(), align_corners=False), x, [1, 3, 2, 2]


def layers(rng):
    for axes in (1, 2, 3):
        x, fixed = [1, 6, *sizes(rng, axes)], (torch.randn(6), torch.rand(6) + 0.5)
        yield "group norm", lambda x, *w, g=rng.choice([1, 2, 3, 6]): F.group_norm(x, g, *w), x, [6], [6]
        yield "instance norm", lambda x, *w: F.instance_norm(x, None, None, *w, eps=0.1), [2, *x[1:]], [6], [6]
        yield "batch norm", lambda x, *w, s=fixed: F.batch_norm(x.contiguous(), *s, *w), x, [6], [6]
        yield "layer norm", lambda x, w: F.layer_norm(x, w.shape, w), x, x[-axes:]
    a, b, c = sizes(rng, 3)
    yield "rms norm", lambda x, w: F.rms_norm(x, w.shape, w), [a, b], [b]
    yield "linear", F.linear, [2, a, b], [c, b], [c]
    yield "matmul", lambda x, y, z: x @ y @ z, [2, 1, a, b], [3, b, c], [c]
    yield "addmm", lambda *x: torch.addmm(*x, beta=0.5, alpha=2), [c], [a, b], [b, c]
    yield "baddbmm", torch.baddbmm, [2, a, c], [2, a, b], [2, b, c]
    yield "einsum", lambda *x: torch.einsum("...iX, Xo, o -> ...oi", *x), [2, a, b], [b, c], [c]
    yield "tensordot", lambda x, y: torch.tensordot(x, y, ([0], [1])), [a, b], [c, a]
    attend, heads = F.scaled_dot_product_attention, ([2, 4, a, c], [2, 4, b, c], [2, 4, b, c])
    seen = torch.rand(a, b) < torch.linspace(0, 1, a)[:, None]
    yield "attention", attend, *heads
    yield "attention with a bias", lambda *x: attend(*x, scale=0.3), *heads, [4, 1, b]
    yield "masked attention", lambda *x: attend(*x, seen), [2, a, c], [2, b, c], [2, b, 2]
    yield "grouped", lambda *x: attend(*x, is_causal=True, enable_gqa=True), heads[0], [2, 2, b, c], [2, 2, b, c]


def few_modes(x, weight, axes, shifted):
    """An FNO's layer: with a corner of the spectrum for each sign, or with one block in the middle."""
    dims = list(range(-axes, 0))
    spectrum = torch.fft.rfftn(x, dim=dims, norm="ortho")
    spectrum = torch.fft.fftshift(spectrum, dims[:-1]) if shifted else spectrum
    mixed = torch.zeros_like(spectrum)
    for corner in itertools.product([slice(1, 4)] if shifted else [slice(2), slice(-1, None)], repeat=axes - 1):
        mixed[..., *corner, :3] = spectrum[..., *corner, :3] * torch.view_as_complex(weight.contiguous())
    return torch.fft.irfftn(torch.fft.ifftshift(mixed, dims[:-1]) if shifted else mixed, x.shape[-axes:], dims)


def spectral(rng):
    for axes, shifted in ((1, False), (2, True), (3, False)):
        x = [1, 2, *sizes(rng, axes - 1, 5, 7), 4 if shifted else rng.randint(6, 9)]
        yield f"few modes {x}", lambda *x, a=(axes, shifted): few_modes(*x, *a), x, [3, 2]

    def of_complex(function):
        return lambda *parts: function(*map(torch.complex, parts[::2], parts[1::2]))

    for axes in (1, 2, 3, 4):
        x, dims = sizes(rng, 4, 2, 5), rng.sample(range(4), axes)
        options = {"dim": dims, "norm": rng.choice(["forward", "backward", "ortho"]), "s": sizes(rng, axes)}
        yield f"rfftn {options}", lambda x, o=options: torch.fft.rfftn(x, **o), x
        for name in ("irfftn", rng.choice(["fftn", "ifftn"])):
            yield f"{name} {options}", of_complex(lambda z, f=getattr(torch.fft, name), o=options: f(z, **o)), x, x
    x = sizes(rng, 2)
    yield "of reals", lambda x: torch.fft.fftshift(torch.fft.fft2(x)) + torch.fft.ifft(x), x
    yield "parts", of_complex(lambda z: z.real * z.imag + z.abs() + z.angle() + (2j * z.conj()).exp()), x, x
    yield "pairs", lambda x: torch.view_as_complex(x.contiguous()) * torch.polar(x[..., 0].abs(), x[..., 1]), [*x, 2]
    yield "modes", of_complex(lambda *z: torch.einsum("bixy,ioxy->boxy", *z)), *[[2, 3, *x]] * 2, *[[3, 2, *x]] * 2


class Cases(nn.Module):
    """Each case's operands are parameters. They are stored transposed, since operations must take any order of axes."""

    def __init__(self, group):
        super().__init__()
        rng, self.cases, self.operands = random.Random(SEED), [], nn.ParameterList()
        torch.manual_seed(SEED)
        for name, function, *shapes in group(rng):
            orders = [rng.sample(range(len(shape)), len(shape)) for shape in shapes]
            self.cases.append((name, function, dict(enumerate(orders, len(self.operands)))))
            for shape, order in zip(shapes, orders, strict=True):
                self.operands.append(torch.randn([shape[order.index(axis)] for axis in range(len(shape))]))

    def results(self):
        for _, function, orders in self.cases:
            y = function(*(self.operands[index].permute(order) for index, order in orders.items()))
            yield (torch.view_as_real(y) if y.is_complex() else y).flatten()

    def forward(self, x):
        return x * torch.cat(list(self.results()))[:, None]


GROUPS = entrywise, reductions, moves, convolutions, windows, layers, spectral
used = {}


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_values_and_gradients_are_pytorchs(group):
    module, x = Cases(group), torch.ones(1, 1, 1)
    result, keys = translate(export(module, (x,)), module, {})
    graph, weights, arrays = written(with_partial_transforms(result), keys)
    config = ImportedConfig(
        module="", grid=(1,), inputs=1, history=1, predicts="state", scalars=(), sites=(), weights=weights, graph=graph
    )
    used[group] = {node.op for node in config.parsed()}
    expected = list(module.results())
    cotangent = torch.randn(sum(map(len, expected)))
    torch.cat(expected).backward(cotangent)

    def ours(arrays):
        network = with_arrays(Network(config), {f"weights.{index}.kernel": x for index, x in enumerate(arrays)})
        return network(config.parsed(), jnp.ones((1, 1, 1)), None, None).ravel()

    def with_gradients(arrays):
        values, backward = jax.vjp(ours, arrays)
        return values, backward(cotangent.numpy())[0][: len(module.operands)]

    values, gradients = jax.jit(with_gradients)(arrays)
    values, wrong = np.split(np.asarray(values), np.cumsum([len(each) for each in expected])), []
    for (name, _, orders), value, wanted in zip(module.cases, values, expected, strict=False):
        pairs = {"value": (value, wanted.detach())}
        pairs |= {f"gradient {at}": (gradients[index], module.operands[index].grad) for at, index in enumerate(orders)}
        for what, (actual, theirs) in pairs.items():
            if not np.linalg.norm(np.asarray(actual) - theirs.numpy()) <= 2e-5 * theirs.norm():
                wrong.append(f"{name}: {what}")
    assert not wrong
    if len(used) == len(GROUPS):
        assert set(OPS).difference(*used.values()) == {"modulate"}  # which the tests of whole models cover
