"""Each kind of training, from its shipped config, at a tiny size."""

import dataclasses
import json
import shutil
import sys
from pathlib import Path
from unittest.mock import MagicMock

import h5py
import jax
import numpy as np
import pytest
import yaml
from helpers import DATA, Extrapolator, as_vector, random_walks, relative_error
from tensorboardX.proto.event_pb2 import Event

import jaxretro
from jaxretro import InputError
from jaxretro.core.family import family_of
from jaxretro.core.weights import named_arrays, with_arrays
from jaxretro.training import latents
from jaxretro.training.job import job_config, run_job, starting_model
from jaxretro.training.objectives import WindowLoss

RB = DATA / "lola/rb_crps/data.hdf5"
SHORT = ["steps=40", "batch=2", "backbone_rate=1e-2", "noise_rate=1e-2", "epochs=10", "warmup=1"]
AUTOENCODER = "model.autoencoder={latent_channels: 3, widths: [4, 4, 4], blocks: [1, 0, 0], heads: [0, 0, 0]}"
LOLA = "model.transformer={width: 16, blocks: 1, heads: 2, embedding: 8}"
WALRUS = "model={width: 16, blocks: 1, heads: 2, inner: 4, dimensions: [2], history: 2, patch: 4, jitter: false}"


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def assert_learned(run):
    losses = [line["loss"] for line in metrics(run)]
    assert np.mean(losses[-20:]) < 0.9 * np.mean(losses[:10])


def trained(name, out, *assignments, data=RB):
    latest = {assignment.partition("=")[0]: assignment for assignment in (*SHORT, *assignments)}
    run_job(job_config(name, [f"data={data}", *latest.values()]), out)
    assert_learned(out)
    return out


@pytest.fixture(scope="module")
def autoencoder(tmp_path_factory):
    return trained("paper/lola/autoencoder", tmp_path_factory.mktemp("ae"), AUTOENCODER, "model.latent_noise=0.01")


@pytest.fixture(scope="module")
def base(autoencoder, tmp_path_factory):
    return trained("paper/lola/base", tmp_path_factory.mktemp("base"), LOLA, f"autoencoder={autoencoder}")


def test_lola_trains_in_its_autoencoders_latent_space(autoencoder, base):
    coder, lola = jaxretro.load(autoencoder), jaxretro.load(base)
    np.testing.assert_array_equal(as_vector(lola.autoencoder), as_vector(coder.autoencoder))
    assert (lola.binding.channels, lola.config.label.scalars) == (coder.binding.channels, ("Rayleigh", "Prandtl"))
    assert len(list(base.glob("latents/*/*.float32"))) == 4 * len(jaxretro.open_well(RB))
    with pytest.raises(InputError, match="makes no forecasts"):
        jaxretro.rollout(coder, jaxretro.open_well(RB)[0], 1)
    with pytest.raises(InputError, match="does not train its autoencoder"):
        run_job(job_config("paper/lola/base", [f"data={RB}", "autoencoder=null", AUTOENCODER]), None)


def test_the_cache_changes_no_result(autoencoder, base, tmp_path):
    trained("paper/lola/base", tmp_path, LOLA, f"autoencoder={autoencoder}", "cache=false")
    assert not (tmp_path / "latents").exists()
    assert relative_error(*([line["loss"] for line in metrics(run)] for run in (tmp_path, base))) < 1e-4


def test_the_cache_resumes_and_serves_only_its_own_encoder_and_data(deterministic, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxretro.core.spans._READ_VALUES", 5 * 32 * 16 * 4)
    sim, file = deterministic.sim, Path(shutil.copyfile(RB, tmp_path / "data.hdf5"))

    def encoded(sim):
        """How many trajectories had to be encoded."""
        before = {path: path.stat().st_ino for path in tmp_path.rglob("*.float32")}
        cache, data = latents.LatentCache(tmp_path, sim), [jaxretro.open_well(file)[0][start:] for start in (0, 1)]
        cache.fill(data)
        assert relative_error(cache.read(data[1]), latents._encode(sim, data[1].fields)) < 1e-5
        return sum(before.get(path) != path.stat().st_ino for path in tmp_path.rglob("*.float32"))

    def shifted(name):
        return with_arrays(sim, {name: named_arrays(sim)[name] + 1})

    assert [encoded(sim), encoded(shifted("transformer.embed.bias"))] == [2, 0]
    next(tmp_path.rglob("*.float32")).write_bytes(b"cut short")
    assert [encoded(sim), encoded(shifted("autoencoder.to_latent.bias"))] == [1, 2]
    with h5py.File(file, "a") as opened:
        opened["t0_fields/pressure"][0, 3] += 1
    assert encoded(sim) == 2


def test_crps_from_scratch_and_finetuning_on_its_compute(autoencoder, tmp_path):
    settings = LOLA, f"autoencoder={autoencoder}", "members=2", "steps=200"
    crps = trained("paper/lola/crps_from_scratch", tmp_path / "crps", *settings)
    assert jaxretro.load(crps).is_probabilistic
    config = job_config("finetune", ["checkpoint=c", f"data={RB}", f"match={crps}"])
    assert (config.steps, config.batch, config.members, config.noise, config.augment) == (200, 4, 1, None, "upstream")


def test_deterministic_finetuning(deterministic, tmp_path):
    jaxretro.save(deterministic.sim, tmp_path / "base")
    run = trained("paper/lola/finetune", tmp_path / "run", f"checkpoint={tmp_path / 'base'}", "optimizer=lion")
    assert not jaxretro.load(run).is_probabilistic


def test_diffusion_from_a_checkpoint_and_from_scratch(autoencoder, base, tmp_path):
    longer = "steps=200", "batch=4"  # its loss varies much with the noise level drawn
    trained("paper/lola/diffusion_from_scratch", tmp_path / "a", LOLA, f"autoencoder={autoencoder}", *longer)
    run = trained("paper/lola/diffusion", tmp_path / "b", f"checkpoint={base}", *longer)
    assert family_of(jaxretro.load(run)) == "lola_diffusion"


def test_a_mixture_compiles_once_for_each_kind_of_batch(tmp_path, monkeypatch):
    traced, call = [], WindowLoss.__call__
    monkeypatch.setattr(
        WindowLoss, "__call__", lambda self, *given: traced.append(given[1].bound) or call(self, *given)
    )

    def rising(name, grid, names, **described):
        fields = np.broadcast_to(np.arange(9.0)[:, None, None, None], (9, *grid, len(names)))
        return jaxretro.Trajectory(fields, names=names, dataset=name, **described)

    constants = {"constant_fields": np.ones((8, 8, 1)), "constant_names": ["density"]}
    data = [
        rising("channel", (8, 4), ["p", "v_x", "v_y"], boundaries=["periodic", "wall"]),
        rising("box", (8, 8), ["p", "q"], boundaries="open", **constants),
    ]
    config = job_config("paper/halfwalrus/base", [f"data={RB}", *SHORT, WALRUS, "augment=upstream", "cooldown=1"])
    jaxretro.train(starting_model(config, data, None), data, dataclasses.replace(config, accumulation=1), out=tmp_path)
    assert_learned(tmp_path)
    assert len(traced) == len(set(traced)) == 2
    sim = jaxretro.load(tmp_path)
    for history in (trajectory[:2] for trajectory in data):
        assert jax.eval_shape(lambda h=history: jaxretro.rollout(sim, h, 2)).shape == (1, *history.shape)


def test_poseidon_from_scratch(tmp_path):
    model = "model={size: 8, width: 8, depths: [1], heads: [2], skips: [0], window: 2}"
    trained("adapt", tmp_path, "checkpoint=null", "family=poseidon", model, "cooldown=1", "time_stride=2", "steps=150")
    assert jaxretro.load(tmp_path).time_stride == 2


def test_rollouts_are_scored_in_training_and_trackers_get_every_line(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", wandb := MagicMock())
    wandb.init.return_value.__exit__.return_value = False
    sim, held_out = jaxretro.retrofit(Extrapolator(), key=jax.random.key(0)), random_walks(1, seed=1)
    config = {"steps": 4, "batch": 4, "rollout_every": 2, "rollout_steps": 99, "tensorboard": True, "wandb": "flows"}
    sim = jaxretro.train(sim, random_walks(), config, validation=held_out, out=tmp_path)
    lines = metrics(tmp_path)
    assert [line["step"] for line in lines if "rollout_ssr" in line] == [2, 4]
    forecast = jaxretro.rollout(sim, held_out[0][:2], 10, members=4, key=jax.random.fold_in(jax.random.key(0), 0))
    assert lines[-1]["rollout_crps"] == pytest.approx(
        float(jaxretro.fair_crps(forecast, held_out[0].fields[2:]).mean()), 1e-5
    )

    assert [call.args[0] for call in wandb.init.return_value.__enter__.return_value.log.call_args_list] == lines
    records, logged = next(tmp_path.glob("tensorboard/*")).read_bytes(), {}
    while records:  # each is a length, a checksum, an event and a checksum
        length = int.from_bytes(records[:8], "little")
        event, records = Event.FromString(records[12 : 12 + length]), records[16 + length :]
        logged |= {(event.step, value.tag): value.simple_value for value in event.summary.value}
    assert logged == pytest.approx({(x["step"], name): x[name] for x in lines for name in x.keys() - {"step"}})


def test_a_missing_tracker_is_named_before_any_work(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(InputError, match="pip install wandb"):
        jaxretro.train(Extrapolator(), random_walks(), {"wandb": "flows"}, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_run_from_before_augmentation_resumes_without_it(tmp_path):
    sim, data = Extrapolator(("velocity_x", "velocity_y")), jaxretro.open_well(RB)
    config = {"steps": 4, "batch": 4, "save_every": 2}
    plain = jaxretro.train(sim, data, config | {"augment": "none"}, out=tmp_path)
    assert relative_error(as_vector(jaxretro.train(sim, data, config)), as_vector(plain)) > 1e-6
    record = yaml.safe_load((tmp_path / "config.yaml").read_text())
    (tmp_path / "config.yaml").write_text(yaml.safe_dump({key: record[key] for key in record.keys() - {"augment"}}))
    for _ in range(2):
        shutil.rmtree(tmp_path / "checkpoints/4")
        np.testing.assert_array_equal(as_vector(jaxretro.train(sim, data, config, out=tmp_path)), as_vector(plain))
