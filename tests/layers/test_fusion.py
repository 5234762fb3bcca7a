"""The GPU's kernels. A CPU interprets the fused steps, and can only lower cuDNN's attention."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import as_vector, relative_error, seeded, small_model

import jaxretro
from jaxretro.backbones.lola import TransformerConfig
from jaxretro.backbones.lola import transformer as lola
from jaxretro.backbones.poseidon import PoseidonConfig
from jaxretro.backbones.poseidon.blocks import Stage
from jaxretro.backbones.poseidon.gelu import gelu
from jaxretro.backbones.walrus import WalrusConfig
from jaxretro.backbones.walrus import blocks as walrus
from jaxretro.core.tuning import set_precision
from jaxretro.core.weights import shapes_built_by
from jaxretro.forecast.hoisting import hoisted
from jaxretro.layers.attention import attend_with_bias
from jaxretro.layers.fusion import Narrow, Operand, fuse
from jaxretro.layers.norms import standardise
from jaxretro.layers.positions import rotate
from jaxretro.training.plan import make_plan

KEY = jax.random.key(0)
needs_gpu = pytest.mark.skipif(jax.default_backend() != "gpu", reason="cuDNN needs a GPU")


@pytest.fixture(autouse=True)
def untried(monkeypatch):
    """On a GPU, a kernel that lost its trial would leave these tests comparing the plain path with itself."""
    monkeypatch.setattr("jaxretro.layers.accelerated.checks._can_try", lambda _: False)


def normed(as_kernel, x, branch, bias, gate):
    def step(x, branch, gate):
        return x, x + gate * standardise(branch)

    return fuse(step, x, Operand(branch, bias), gate, as_kernel=as_kernel)


def in_parts(as_kernel, heads, bias, cos, temperature):
    def step(heads, cos, temperature):
        return [rotate(heads[0], cos, 1 - cos, adjacent=True), standardise(heads[1]) * temperature], heads[2] ** 2

    return fuse(step, Operand(heads, bias, in_parts=True), cos, temperature, as_kernel=as_kernel, along=-4, parts=-3)


def entrywise(as_kernel, x, bias):
    return fuse(lambda x: gelu(3 * x).values, Operand(x, bias), as_kernel=as_kernel, sums_rows=False)


@pytest.mark.parametrize(
    ("step", "shapes"),
    [
        (normed, [(2, 37, 68), (2, 37, 68), (68,), (2, 1, 68)]),
        (normed, [(3, 1, 64), (3, 1, 64), (64,), (1, 1, 1)]),
        (in_parts, [(2, 21, 3, 2, 68), (3, 2, 68), (21, 1, 1, 68), (2, 1)]),
        (entrywise, [(70, 100), (100,)]),
    ],
)
def test_a_kernel_and_its_gradient_equal_the_plain_function(step, shapes, monkeypatch):
    """Rows, lanes and turns that do not fill their tiles, and operands that are broadcast in every way."""
    monkeypatch.setattr("jaxretro.layers.accelerated.tiles._FEWEST_PROGRAMS", 3)
    arrays = [seeded(str(index), *shape) for index, shape in enumerate(shapes)]

    def both_passes(as_kernel, *arrays):
        results, pull_back = jax.vjp(lambda *arrays: step(as_kernel, *arrays), *arrays)
        return jax.tree.leaves((results, pull_back(jax.tree.map(jnp.sin, results))))

    for fused, plain in zip(
        *(jax.jit(both_passes, static_argnums=0)(each, *arrays) for each in (True, False)), strict=True
    ):
        assert relative_error(fused, plain) < 1e-5


def walrus_block():
    config = WalrusConfig(width=24, heads=2, time_heads=4, causal=False, hidden=20)
    conditioning = walrus.Conditioning(*(seeded(part, 1, 2, 2, 24) / 3 for part in "abc"))
    arguments = seeded("x", 1, 2, 2, 37, 24), conditioning, conditioning, seeded("rotation", 2, 1, 37, 12)
    return partial(walrus.Block, config), walrus.Block.__call__, arguments


def lola_block():
    config, keys = TransformerConfig(width=24, heads=3, dropout=0.2, patch=(1, 1, 1)), jax.random.split(KEY, 3)
    arguments = *seeded("x", 2, 3, 37, 24), seeded("modulation", 4, 3, 24) / 3, seeded("rotation", 2, 37, 3, 8)
    return partial(lola.Block, config), partial(lola.Block.__call__, dropout_keys=keys), arguments


def poseidon_stage():
    def apply(stage, x, lead_time):
        return stage(x, stage.tables(lead_time), None, jnp.ones((2, 2, 1)))

    config = PoseidonConfig(size=28, width=12, depths=(2,), heads=(2,), skips=(0,), window=4)
    return partial(Stage, config, 0, False), apply, (seeded("x", 3, 49, 12), seeded("lead time", 3))


@pytest.mark.parametrize("case", [walrus_block, lola_block, poseidon_stage])
def test_a_blocks_gradients_by_kernels_are_close_to_float32(case, monkeypatch):
    monkeypatch.setattr("jaxretro.layers.precision._has_recent_gpu", lambda: True)
    build, apply, arguments = case()
    block = jax.tree.map_with_path(lambda path, x: seeded(str(path), *x.shape) / 4, shapes_built_by(build))
    gradient = jax.jit(jax.grad(lambda inputs: jnp.sin(apply(*inputs) / 4).sum()))
    mixed, exact = (gradient((set_precision(block, each), *arguments)) for each in ("mixed", "highest"))
    # Some are zero but for rounding, such as that of the keys' bias.
    floor = 1e-3 * np.linalg.norm(as_vector(exact))
    for ours, expected in zip(jax.tree.leaves(mixed), jax.tree.leaves(exact), strict=True):
        assert np.linalg.norm(ours - expected) < 3e-2 * max(np.linalg.norm(expected), floor)


def test_a_narrow_result_is_bfloat16_with_zeros_as_padding():
    x = seeded("x", 5, 68)
    result = fuse(lambda x: Narrow(x + 1, multiple=8), x, as_kernel=True)
    np.testing.assert_array_equal(result, np.pad(x + 1, [(0, 0), (0, 4)]).astype(jnp.bfloat16))


@pytest.mark.parametrize("family", ["lola", *(pytest.param(name, marks=needs_gpu) for name in ("walrus", "poseidon"))])
def test_a_mixed_rollout_by_kernels_is_close_to_float32(probabilistic, family, monkeypatch):
    monkeypatch.setattr("jaxretro.layers.precision._has_recent_gpu", lambda: True)
    *sims, data = mixed_and_exact(probabilistic, family)
    assert relative_error(*(jaxretro.rollout(sim, data[0][:4], steps=2, members=2) for sim in sims)) < 2e-2


@needs_gpu
def test_cudnn_gives_each_mapped_sample_its_own_bias_gradient():
    arrays, bias = [seeded(name, 3, 2, 16, 4, 12) / 2 for name in "qkv"], seeded("bias", 4, 16, 16)

    def gradients(precision):
        def loss(*arrays):
            return (attend_with_bias(*arrays, precision).astype(jnp.float32) ** 2).sum()

        return jax.jit(jax.vmap(jax.grad(loss, (0, 1, 2, 3)), (0, 0, 0, None)))(*arrays, bias)

    for mixed, exact in zip(gradients("mixed"), gradients("highest"), strict=True):
        assert relative_error(mixed, exact) < 2e-2


def test_hoisting_moves_what_is_fixed_and_leaves_broadcasts():
    def loop(table, x):
        def body(x):
            return x * jnp.broadcast_to(jnp.exp(table[1]), x.shape)

        turn = hoisted(body, x)
        return jax.lax.fori_loop(0, 3, lambda _, x: turn(x), x)

    table, x = jnp.asarray(seeded("table", 2, 4)), seeded("x", 5, 4)
    assert relative_error(loop(table, x), x * np.exp(3 * table[1:])) < 1e-6
    *outside, scan = jax.make_jaxpr(loop)(table, x).eqns
    assert "exp" in str(outside) and "exp" not in str(scan) and "broadcast_in_dim" in str(scan)


def mixed_and_exact(probabilistic, family):
    sim, data = (probabilistic.sim, probabilistic.data) if family == "lola" else small_model(family)
    return sim.with_precision("mixed"), sim.with_precision("highest"), data


@needs_gpu
@pytest.mark.parametrize("settings", [{}, {"remat": "blocks"}, {"unroll": 2, "unroll_share": 1}], ids=str)
@pytest.mark.parametrize("family", ["lola", "walrus", "poseidon"])
def test_gradients_by_kernels_are_close_to_float32(probabilistic, family, settings):
    def gradient(sim):
        plan = make_plan(sim, data, {"batch": 2, "objective": "mse", "augment": "none"} | settings, None)
        trainer, batch = plan.trainer(plan.sim), next(plan.batches(range(1)))
        parameters = trainer.initial_state(plan.sim).parameters
        return as_vector(jax.jit(trainer.loss_and_gradients)(parameters, trainer.frozen, trainer.key, batch)[1])

    mixed, exact, data = mixed_and_exact(probabilistic, family)
    assert relative_error(gradient(mixed), gradient(exact)) < 5e-2
