"""Which paths a device takes: kernels on trial, the switch, TF32, and the CPU of a machine with a GPU."""

import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import pretend_cudnn, relative_error, seeded, small_model

import jaxretro
from jaxretro import InputError
from jaxretro._util.devices import on_cpu
from jaxretro.layers.accelerated import checks
from jaxretro.layers.attention import attend, attend_with_bias
from jaxretro.layers.fusion import Narrow, fuse
from jaxretro.layers.norms import standardise
from jaxretro.layers.precision import takes_kernels
from jaxretro.training.plan import make_plan

SHAPES = [jax.ShapeDtypeStruct((8, 16), jnp.float32)]


@pytest.fixture
def on_trial(monkeypatch):
    monkeypatch.setattr(checks, "_can_try", lambda _: True)
    monkeypatch.setattr(checks, "VERDICTS", {})
    monkeypatch.setattr(checks, "_seconds", lambda *_: 1.0)


@pytest.fixture
def cudnn_by_xla(monkeypatch):
    """Our code around cuDNN, with XLA's attention in its place and cuDNN's refusal of odd lengths."""
    real = jax.nn.dot_product_attention

    def stand_in(query, key, *arrays, implementation, **options):
        assert query.shape[1] % 2 == key.shape[1] % 2 == query.shape[-1] % 8 == 0
        return real(*(x.astype(jnp.float32) for x in (query, key, *arrays)), **options).astype(query.dtype)

    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    monkeypatch.setattr("jaxretro.layers.attention._takes_cudnn", lambda precision, *_: precision == "mixed")


@jax.custom_jvp
def wrong_slope(x):
    return jnp.sin(x)


wrong_slope.defjvps(lambda tangent, _, x: tangent)


@pytest.mark.parametrize(
    ("fast", "fault"),
    [
        (lambda x: jnp.pad(jnp.sin(x), [(0, 0), (0, 8)]).astype(jnp.bfloat16), None),
        (lambda x: 1.1 * jnp.sin(x), "in its values"),
        (lambda x: jnp.sin(x).at[0, 0].set(jnp.nan), "in its values"),
        (wrong_slope, "in its gradients"),
        (lambda x: {}["Unsupported GPU device kind"], "fails with KeyError"),
    ],
)
def test_a_path_is_tried_once_and_left_out_if_it_fails_or_differs(on_trial, caplog, fast, fault):
    for _ in range(2):
        assert checks.trusted("path", lambda x: [fast(x)], lambda x: [jnp.sin(x)], SHAPES) == (fault is None)
    assert [fault in line for line in caplog.messages] == [True] * (fault is not None)


def test_a_slower_path_is_left_out(on_trial, monkeypatch, caplog):
    seconds = iter([2.0] * 2 * checks._REPEATS + [1.0] * 2 * checks._REPEATS)
    monkeypatch.setattr(checks, "_seconds", lambda *_: next(seconds))
    assert not checks.trusted("path", lambda x: [x], lambda x: [x], SHAPES)
    assert "2 times as long" in caplog.text


@pytest.mark.parametrize("works", [True, False])
def test_a_kernel_is_tried_from_inside_a_trace_and_the_plain_path_stands_in(on_trial, monkeypatch, works):
    if not works:
        monkeypatch.setattr("jaxretro.layers.accelerated.tiles.Tiling.run", lambda *_: {}["no such device"])
    monkeypatch.setattr("jaxretro.layers.accelerated.kernels._TRIAL_VALUES", 100)
    x, gain = seeded("x", 3, 5, 7, 12), seeded("gain", 5, 1, 12)
    step = jax.jit(jax.vmap(lambda x: fuse(lambda x, gain: Narrow(gain * standardise(x)), x, gain, as_kernel=True)))
    assert step(x).dtype == (jnp.bfloat16 if works else jnp.float32)
    assert list(checks.VERDICTS.values()) == [works]
    assert relative_error(step(x), gain[None] * standardise(jnp.asarray(x))) < 1e-2


@pytest.mark.parametrize(("tokens", "biased"), [(9, False), (10, False), (10, True)])
def test_attention_passes_its_trial_and_pads_an_odd_length_unseen(on_trial, cudnn_by_xla, tokens, biased):
    arrays = [seeded(name, 3, 2, tokens, 4, 12) / 2 for name in "qkv"] + [seeded("bias", 3, 4, tokens, tokens)] * biased

    def gradients(precision):
        def loss(arrays):
            return ((attend_with_bias if biased else attend)(*arrays, precision).astype(jnp.float32) ** 2).sum()

        return jax.jit(jax.vmap(jax.grad(loss)))(arrays)

    for mixed, exact in zip(gradients("mixed"), gradients("highest"), strict=True):
        assert 0 < relative_error(mixed, exact) < 2e-2
    assert list(checks.VERDICTS.values()) == [True]


def test_a_variable_turns_the_kernels_off(monkeypatch):
    monkeypatch.setattr("jaxretro.layers.precision._has_recent_gpu", lambda: True)
    assert takes_kernels("mixed")
    monkeypatch.setenv("JAXRETRO_KERNELS", "off")
    assert not takes_kernels("mixed")
    monkeypatch.setenv("JAXRETRO_KERNELS", "perhaps")
    with pytest.raises(InputError, match="JAXRETRO_KERNELS"):
        takes_kernels("mixed")


def test_mixed_precision_runs_on_the_cpu_of_a_machine_with_a_gpu(probabilistic, monkeypatch):
    sim, cpu = probabilistic.sim.with_precision("mixed"), jax.devices("cpu")[0]
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert not on_cpu()
    with jax.default_device(cpu):
        assert on_cpu() and not takes_kernels("mixed")
    assert np.isfinite(jaxretro.rollout(sim, probabilistic.history, 1, devices=[cpu])).all()


def test_pallas_is_not_imported_on_a_cpu():
    code = "import sys, jaxretro.cli.demo; "
    code += "jaxretro.core.family.find_family('walrus'); "
    code += "sys.exit(bool({'jax.experimental.pallas', 'jaxretro.layers.accelerated'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("family", "precision", "exact"),
    [
        ("poseidon", "float32", True),
        ("walrus", "float32", False),
        ("walrus", "highest", True),
        ("lola", "highest", True),
    ],
)
def test_a_gpu_takes_tf32_only_where_upstream_does(probabilistic, family, precision, exact, monkeypatch):
    sim, data = (probabilistic.sim, probabilistic.data) if family == "lola" else small_model(family)
    sim = sim.with_precision(precision)
    pretend_cudnn(monkeypatch)
    with jax.default_matmul_precision(None):
        plan = make_plan(sim, data, {"batch": 1}, None)
        step = plan.trainer(plan.sim).trace(plan.batch_shapes()[0])
        forecast = jax.jit(lambda sim: jaxretro.rollout(sim, data[0][:4], 1)).trace(sim)
        for traced in (step, forecast):
            text = traced.lower(lowering_platforms=("cuda",)).as_text()
            products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
            assert products and all("HIGHEST" in line for line in products) == exact
