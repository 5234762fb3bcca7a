"""Dry runs for GPUs that are not here. They need the `dry-run` extra, and no PyTorch."""

import re
import subprocess
import sys
from importlib.util import find_spec

import jax
import pytest
from helpers import seeded

import jaxretro
from jaxretro import InputError
from jaxretro._util.devices import local_devices
from jaxretro._util.offline import compiling_for
from jaxretro.forecast.ensembles import prepare
from jaxretro.forecast.sizing import fit_forecast
from jaxretro.layers.building import build
from jaxretro.training.estimate import estimate

needs_compiler = pytest.mark.skipif(
    not find_spec("jax_cuda13_plugin") or jax.default_backend() != "cpu", reason="needs the dry-run extra, and no GPU"
)

WALRUS = {"width": 24, "blocks": 1, "heads": 2, "inner": 2, "dimensions": [2], "history": 2, "patch": 8}
LOLA = {"transformer": {"width": 32, "heads": 2, "blocks": 1, "patch": [1, 8, 8]}, "window": 3}
POSEIDON = {"width": 8, "depths": [1], "heads": [2], "skips": [0], "patch": 4}


def model(family, odd):
    """Walrus has 3 x 3 tokens or 2 x 2, Lola 3 x 3 x 3 or 3 x 2 x 2, and a window of Poseidon's 3 x 3 or 2 x 2."""
    side = 16 if family == "walrus" or not odd else 24
    values = {"walrus": WALRUS, "lola": LOLA, "poseidon": POSEIDON | {"size": side, "window": 2 + odd}}[family]
    data = [jaxretro.Trajectory(seeded("u", 9, side, side, 1), names=["u"], boundaries="open" if odd else "periodic")]
    shapes = jax.eval_shape(lambda key: jaxretro.retrofit(build(family, values, data, key), key=key), jax.random.key(0))
    return shapes.with_precision("mixed"), data


@pytest.fixture
def programs(monkeypatch):
    """The text of each that is compiled."""
    texts, real = [], jaxretro._util.memory.compile_traced

    def compile_traced(traced):
        texts.append((compiled := real(traced)).as_text())
        return compiled

    monkeypatch.setattr(jaxretro._util.memory, "compile_traced", compile_traced)
    return texts


@needs_compiler
@pytest.mark.parametrize("odd", [False, True])
@pytest.mark.parametrize("family", ["walrus", "lola", "poseidon"])
def test_a_step_and_a_rollout_compile(family, odd, programs):
    sim, data = model(family, odd)
    with compiling_for("h100"):
        step = estimate(sim, data, {"batch": 2, "members": 2}).fit
        rollout = fit_forecast(prepare(sim, data[0][:2], 2, 2, devices=local_devices()), 2, None, True)
    takes_cudnn = not (odd and family == "poseidon")
    networks = [text for text in programs if not text.startswith("HloModule jit__start")]
    assert [("xla.gpu.triton" in text, "__cudnn$fmha" in text) for text in networks] == [(True, takes_cudnn)] * 2
    assert ("SoftmaxBackward" in programs[0]) == takes_cudnn
    assert step.need.total > rollout.need.total > 0 and step.flops > rollout.flops > 0
    assert step.limit == pytest.approx(0.95 * 0.75 * 85e9, rel=1e-2)


@needs_compiler
@pytest.mark.parametrize("family", ["walrus", "lola", "poseidon"])
def test_members_that_sample_symmetries_compile(family, programs):
    sim, data = model(family, odd=False)
    with compiling_for("h100", 2):
        sampled = prepare(sim, data[0][:2], 2, 4, devices=local_devices(), symmetries={"rolls": "all", "flips": "all"})
        fit_forecast(sampled, 2, None, True)
    assert any("__cudnn$fmha" in text for text in programs)


@needs_compiler
def test_an_unrolled_step_with_odd_tokens_compiles_sharded_over_a100s(programs):
    sim, data = model("walrus", odd=True)
    with compiling_for("a100", 4):
        found = estimate(sim, data, {"batch": 2, "members": 2, "fsdp": True, "unroll": 2, "unroll_share": 1})
    assert found.layout.startswith("4 of 4 devices [NVIDIA A100")
    assert all(word in programs[0] for word in ("all-gather", "reduce-scatter", "SoftmaxBackward"))


@needs_compiler
def test_the_commands_plan_for_a_gpu_and_write_nothing(tmp_path):
    _, data = model("lola", odd=False)
    described = {"names": ["u"], "boundaries": ["periodic"] * 2}
    jaxretro.write_well(tmp_path / "data", dict.fromkeys(["train", "test"], data[0].fields[None]), **described)
    jaxretro.save(build("lola", LOLA, data, jax.random.key(0)), tmp_path / "base")
    for command in (
        "retrofit base data --devices 2 --batch 2 --members 2 precision=float32",
        "rollout base data --steps 1",
        "evaluate base --data data --members 2 --steps 1 --perturbation 0",
    ):
        arguments = [
            sys.executable,
            "-m",
            "jaxretro",
            *command.split(),
            "--out",
            "out",
            "--dry-run",
            "--device",
            "h100",
        ]
        result = subprocess.run(arguments, cwd=tmp_path, text=True, capture_output=True)
        assert re.search(r"Plan: .*\nMemory per device.* of 60.5 GB\n(.*\n)?FLOPs", result.stdout), result.stderr
        assert "Traceback" not in result.stderr and not (tmp_path / "out").exists()


def test_an_unknown_device_is_refused():
    with pytest.raises(InputError, match="h100, a100"), compiling_for("h1000"):
        pass
