"""Plans that fit a limit, found in few compilations, with unchanged results."""

import logging
import re
from contextlib import contextmanager
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Extrapolator, as_vector, random_walks, relative_error, small_model

import jaxretro
from jaxretro import InputError, TrainConfig
from jaxretro._util import memory
from jaxretro._util.costs import least_working_bytes
from jaxretro._util.memory import Choice, Need, fit, memory_limit
from jaxretro._util.settings import read_yaml
from jaxretro.training.estimate import estimate
from jaxretro.training.plan import make_plan
from jaxretro.training.stages import claim_folder

DATA = random_walks(grid=(4096,))
RUN = {"steps": 2, "batch": 8, "members": 4}


@pytest.fixture(scope="module")
def sim():
    return jaxretro.retrofit(Extrapolator(), key=jax.random.key(0))


@contextmanager
def compilations():
    names = []

    def listen(event, _, fun_name="", **__):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def stated_need(call):
    with pytest.raises(InputError, match="even with") as refusal:
        call(1e-6)
    return float(re.search(r"needs (\S+) GB", str(refusal.value))[1])


def planned_gb(caplog):
    return float(re.findall(r"estimate: (\S+) GB", caplog.text)[-1])


def test_training_fits_a_limit_with_the_same_result_and_records_its_plan(sim, one_device, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    with compilations() as compiled:
        roomy = jaxretro.train(sim, DATA, RUN)
    assert compiled.count("jit(_step)") == 1
    assert "accumulation=1 remat=products fsdp=false" in caplog.text
    limit = planned_gb(caplog) / 3
    with compilations() as compiled:
        tight = jaxretro.train(sim, DATA, RUN | {"memory_gb": limit}, out=tmp_path)
    assert planned_gb(caplog) <= limit and compiled.count("jit(_step)") <= 2
    record = read_yaml(tmp_path / "config.yaml")
    assert (record["accumulation"], record["planned"]["accumulation"]) == (None, 4)
    assert relative_error(as_vector(tight), as_vector(roomy)) < 1e-5


def test_a_refusal_leaves_nothing_and_its_figure_is_enough(sim, one_device, tmp_path):
    def train(memory_gb):
        return jaxretro.train(sim, DATA, RUN | {"memory_gb": memory_gb, "accumulation": 2}, out=tmp_path / "run")

    with compilations() as compiled:
        need = stated_need(train)
    assert compiled.count("jit(_step)") <= 2 and not (tmp_path / "run").exists()
    train(need)
    planned = read_yaml(tmp_path / "run/config.yaml")["planned"]
    assert (planned["accumulation"], planned["member_chunk"]) == (2, 1)


def test_a_simulators_own_limits_are_kept(sim):
    config = make_plan(sim.with_limits(member_chunk=2, frame_chunk=3), DATA, RUN | {"frame_chunk": 5}, None).config
    assert (config.member_chunk, config.frame_chunk, config.remat) == (2, 5, None)


def test_weights_are_sharded_only_when_they_must_be():
    sim = Extrapolator(names=[f"u{index}" for index in range(512)])
    data, settings = random_walks(grid=(1,), names=sim.names), {"batch": 4}
    whole = estimate(sim, data, settings).fit
    sharded = estimate(sim, data, settings | {"memory_gb": 0.7 * whole.need.total / 1e9}).fit
    assert (whole.settings["fsdp"], sharded.settings["fsdp"]) == (False, True)


def test_where_weights_dominate_the_least_need_is_without_accumulation(one_device):
    sim = Extrapolator(names=[f"u{index}" for index in range(512)])
    data = random_walks(grid=(1,), names=sim.names)

    def plan(memory_gb, **settings):
        return estimate(sim, data, {"batch": 2, "memory_gb": memory_gb} | settings).fit.need.total

    least = min(plan(None, accumulation=parts, remat="blocks") for parts in (1, 2))
    assert least <= 1e9 * stated_need(plan) < 1.01 * least


def test_a_demo_resumes_with_other_memory_settings(tmp_path):
    claim_folder(tmp_path / "demo.yaml", TrainConfig(accumulation=1, remat="products"), "another")
    claim_folder(tmp_path / "demo.yaml", TrainConfig(memory_gb=2), "another")
    with pytest.raises(InputError, match="another"):
        claim_folder(tmp_path / "demo.yaml", TrainConfig(batch=2), "another")


def test_fsdp_gathers_no_stack_of_kernels():
    sim, data = small_model("walrus", blocks=4)
    plan = make_plan(sim, data, {"batch": 4, "fsdp": True}, None)
    text = plan.trainer(plan.sim).trace(plan.batch_shapes()[0]).lower().as_text()
    gathered = set(re.findall(r"all_gather.*-> tensor<(\w+)xf32>", text))
    for stack in (sim.network.blocks.space.expand, sim.network.time_noise.heads.output):
        whole = "x".join(map(str, stack.kernel.shape))
        assert whole not in gathered and whole.partition("x")[2] in gathered


@pytest.mark.parametrize("streamed", [False, True])
def test_forecasts_fit_a_limit_with_the_same_result(sim, streamed, caplog):
    def forecast(memory_gb):
        run = jaxretro.stream if streamed else jaxretro.rollout
        result = run(sim, DATA[0][:2], np.int64(4), members=np.int64(8), memory_gb=memory_gb, devices=jax.devices()[:2])
        return np.concatenate(list(result), axis=1) if streamed else result

    caplog.set_level(logging.INFO)
    with compilations() as compiled:
        roomy = forecast(None)
    assert compiled.count("jit(_continue)" if streamed else "jit(_whole)") == 1
    usual, need = planned_gb(caplog), stated_need(forecast)
    assert relative_error(forecast(need), roomy) < 1e-5
    assert planned_gb(caplog) <= need < usual


def test_an_evaluation_fits_a_limit_with_the_same_scores(sim, one_device, caplog):
    def scores(memory_gb):
        models = {"base": Extrapolator(), "ours": sim}
        return jaxretro.evaluate(models, DATA[:2], members=4, steps=4, memory_gb=memory_gb).scores["crps"].values

    caplog.set_level(logging.INFO)
    with compilations() as compiled:
        roomy = scores(None)
    assert compiled.count("jit(_continue)") == 3  # with the perturbed row
    usual, need = planned_gb(caplog), stated_need(scores)
    assert relative_error(scores(need), roomy) < 1e-5
    assert planned_gb(caplog) <= need < usual / 2


@pytest.mark.parametrize("seed", range(5))
def test_the_search_finds_the_first_choice_that_fits_in_few_compilations(seed, monkeypatch):
    rng, tried = np.random.default_rng(seed), []
    choices = [Choice({"kind": kind, "size": 2**-n}, kind, 2**-n) for kind in (8, 1) for n in range(9)]
    fixed, slope = rng.uniform(1, 50), rng.uniform(10, 1000)

    def need(settings):
        return Need(10, fixed + slope * settings["kind"] * settings["size"])

    def measured(settings, programs, limit, **_):
        tried.append(settings)
        return memory.Fit(settings, need(settings), limit, 0)

    monkeypatch.setattr(memory, "_measured", measured)
    monkeypatch.setattr(memory, "_least", lambda program: Need(10, 0))  # as if tracing showed nothing
    for limit in need(choices[-1].settings).total + np.geomspace(1e-3, 1e4, 30):
        tried.clear()
        first = next(choice.settings for choice in choices if need(choice.settings).total <= limit)
        assert fit(choices, lambda _: [None], limit, "").settings == first
        assert len(tried) <= 6


def test_the_traced_bound_counts_what_a_gradient_keeps():
    def loss(weights, x):
        return jax.lax.scan(lambda x, weight: (jnp.tanh(x @ weight), None), x, weights)[0].sum()

    traced = jax.jit(jax.grad(loss)).trace(jnp.ones((20, 8, 8)), jnp.ones((1000, 8)))
    real = traced.lower().compile().memory_analysis().temp_size_in_bytes
    assert 20 * 1000 * 8 * 4 <= least_working_bytes(traced.jaxpr.jaxpr) <= real


def test_a_gpus_limit_is_what_jax_has_free_of_it():
    gpu = SimpleNamespace(platform="gpu", memory_stats=lambda: {"bytes_limit": 60e9, "bytes_in_use": 10e9})
    assert memory_limit([gpu], None, own_bytes=4e9) == pytest.approx(0.95 * 54e9)
    assert (memory_limit([gpu], 80), memory_limit([gpu], 20)) == (50e9, 20e9)
    with pytest.raises(InputError, match="above 0"):
        memory_limit([gpu], float("nan"))
