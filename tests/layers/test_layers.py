import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from helpers import relative_error, seeded

from jaxretro.core.tuning import set_precision
from jaxretro.layers.attention import attend_briefly
from jaxretro.layers.dropout import dropout
from jaxretro.layers.linear import Conv, Linear
from jaxretro.layers.patches import fold, overlap_add, overlapping_patches, unfold


@pytest.mark.parametrize("periodic", [False, True])
@pytest.mark.parametrize(("inputs", "outputs"), [(3, 2), (512, 2), (128, 128)])  # a CPU has a method for each
@pytest.mark.parametrize("grid", [(5,), (8, 3), (4, 2, 3)])
def test_convolution_equals_pytorchs(grid, inputs, outputs, periodic):
    rng, axes = np.random.default_rng(0), len(grid)
    torch.manual_seed(0)
    theirs = getattr(torch.nn, f"Conv{axes}d")(
        inputs, outputs, 3, padding=1, padding_mode="circular" if periodic else "zeros"
    )
    ours = jax.eval_shape(lambda: Conv(inputs, outputs, (3,) * axes, nnx.Rngs(0), periodic=periodic))
    ours.kernel = nnx.Param(np.moveaxis(theirs.weight.detach().numpy(), (0, 1), (-1, -2)))
    ours.bias = nnx.Param(theirs.bias.detach().numpy())
    x = rng.normal(size=(2, *grid, inputs)).astype(np.float32)
    expected = theirs(torch.from_numpy(x).movedim(-1, 1)).movedim(1, -1).detach()
    assert relative_error(jax.jit(Conv.__call__)(set_precision(ours, "highest"), x), expected) < 1e-5


def test_folding_equals_pixel_unshuffle():
    x = jnp.arange(2 * 4 * 6 * 3.0).reshape(2, 4, 6, 3)
    expected = torch.pixel_unshuffle(torch.tensor(np.array(x)).movedim(-1, 1), 2).movedim(1, -1)
    np.testing.assert_array_equal(fold(x, (2, 2)), expected)
    np.testing.assert_array_equal(unfold(fold(x, (4, 3)), (4, 3)), x)


@pytest.mark.parametrize("rows", [8, 512])  # a CPU transposes the operands of many rows itself
def test_mixed_precision_takes_both_passes_in_bfloat16_and_gives_float32_gradients(rows):
    layer, x = Linear(64, 32, nnx.Rngs(0)), jax.random.normal(jax.random.key(0), (2, rows, 64))
    gradient = jax.value_and_grad(lambda layer, x: (layer(x) ** 2).sum(), (0, 1))
    mixed = set_precision(layer, "mixed")
    for actual, expected in zip(*(jax.tree.leaves(gradient(each, x)) for each in (mixed, layer)), strict=True):
        assert actual.dtype == jnp.float32
        assert relative_error(actual, expected) < 1e-2
    products = [line for line in jax.jit(gradient).lower(mixed, x).as_text().splitlines() if "dot_general" in line]
    assert [line.partition("->")[0].count("xbf16>") for line in products] == [2, 2, 2]


def test_dropout_keeps_the_mean_and_is_independent_between_rows_and_neighbours():
    keys = jax.random.split(jax.random.key(0), 8)
    result = np.asarray(dropout(jnp.ones((8, 256, 512)), 0.25, keys))
    np.testing.assert_allclose(np.unique(result), [0, 4 / 3], rtol=1e-6)
    np.testing.assert_allclose(result.mean(axis=(1, 2)), 1, atol=0.007)
    rows = np.concatenate([result, np.roll(result[:1], 1, axis=1), np.roll(result[:1], 1, axis=2)]).reshape(10, -1)
    assert np.abs(np.corrcoef(rows) - np.eye(10)).max() < 0.012
    np.testing.assert_array_equal(dropout(jnp.ones((2, 256, 512)), 0.25, keys[3:5]), result[3:5])


@pytest.mark.parametrize("strides", [(6, 2), (1, 8, 4)])
def test_overlapping_patches_give_pytorchs_strided_convolutions(strides):
    axes, functional = len(strides), torch.nn.functional
    x, kernel = seeded("x", 2, *(8 + 2 * stride for stride in strides), 3), seeded("kernel", *[8] * axes, 3, 5)
    theirs = torch.tensor(kernel).movedim((-1, -2), (0, 1))
    down = getattr(functional, f"conv{axes}d")(torch.tensor(x).movedim(-1, 1), theirs, stride=strides)
    up = getattr(functional, f"conv_transpose{axes}d")(down, theirs, stride=strides)
    ours = overlapping_patches(jnp.asarray(x), 8, strides) @ kernel.reshape(-1, 5)
    assert relative_error(ours, down.movedim(1, -1)) < 1e-5
    assert relative_error(overlap_add(ours @ kernel.reshape(-1, 5).T, 8, strides), up.movedim(1, -1)) < 1e-5


@pytest.mark.parametrize(("tokens", "as_on_a_gpu"), [(1056, False), (5, True)])
def test_brief_attention_equals_pytorchs(tokens, as_on_a_gpu, monkeypatch):
    """At Walrus's full size too, where jaxlib 0.10.2 miscompiles the form that a GPU takes."""
    if as_on_a_gpu:
        monkeypatch.setattr("jaxretro.layers.attention.on_cpu", lambda: False)
    arrays, bias = [seeded(name, 1, 6, tokens, 16, 68) for name in "qkv"], seeded("bias", 6, 6, 16)
    tensors = [torch.tensor(array).movedim(1, 3) for array in arrays]
    expected = torch.nn.functional.scaled_dot_product_attention(*tensors, torch.tensor(bias).movedim(2, 0))
    assert relative_error(jax.jit(attend_briefly)(*arrays, bias), expected.movedim(3, 1)) < 1e-5
