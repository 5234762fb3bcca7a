"""What Walrus's trainer does around a network: its scales, its transforms, and the keys that choose them."""

import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest
import yaml
from helpers import DATA, relative_error
from trainer_runs import LOGGED, POSEIDON, RESIZE, RUNS, WALRUS, settings, write_gas, write_run

from jaxretro import InputError, Trajectory, load, open_well, rollout, save, standardising_binding, write_well
from jaxretro.backbones.walrus.fields import find_dataset
from jaxretro.converters import convert, export
from jaxretro.core.family import family_of
from jaxretro.training.config import TrainConfig
from jaxretro.training.run_folder import RunFolder
from jaxretro.training.windows import TrainingWindows

EXPECTED = np.load(DATA / "walrus/trainer.npz")
KEY = jax.random.key(0)


@pytest.fixture(scope="module")
def gas(tmp_path_factory):
    return write_gas(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def by_dataset(tmp_path_factory):
    return convert(write_run(tmp_path_factory.mktemp("walrus") / "run", settings(WALRUS, "Global", "delta")))


def naming(sim, file, **changes):
    """The same fine-tune, had its config named this file."""
    sim = sim.with_binding(sim.binding)
    datasets = (dataclasses.replace(sim.config.datasets[0], statistics=file, **changes),)
    sim.config = dataclasses.replace(sim.config, datasets=datasets)
    return sim


def scales(channel):
    return [channel.std, channel.delta_std]


def root_mean_squares(values, stride=1):
    return [np.sqrt(np.mean(x.astype(float) ** 2)) for x in (values, values[stride:] - values[:-stride])]


@pytest.mark.parametrize("name", RUNS)
def test_a_rollout_is_the_trainers(name, gas, tmp_path):
    data = open_well(write_gas(tmp_path, (24, 40)) if name == "poseidon_oblong" else gas, "test")[0]
    given = RUNS[name]["data"]["module_parameters"]["n_steps_input"]
    sim = convert(write_run(tmp_path / "run", RUNS[name])).bind(data)
    assert family_of(sim) == name.partition("_")[0]
    forecast = sim.binding.transformed(np.asarray(rollout(sim, data[:given], 2)[0]))
    assert relative_error(forecast[:, ::3, ::3], EXPECTED[name]) < 1e-5
    if name == "poseidon_by_sample":
        window = TrainingWindows(sim, [data]).stack([0]).window
        prediction = jax.jit(lambda window: sim.predict(window, None, KEY[None], False))(window)
        loss = np.abs(prediction.forecast[0] - prediction.target).mean()
        np.testing.assert_allclose(loss, EXPECTED[f"{name}_loss"], rtol=1e-5)


@pytest.mark.parametrize("file", ["own.yaml", "../own.yaml", "/a/cluster/own.yaml", "{}/own.yaml"])
def test_the_scales_are_those_of_the_file_that_the_run_names(by_dataset, gas, tmp_path, file):
    folder = shutil.copytree(gas, tmp_path / "gas")
    values = yaml.safe_load((folder / "logged_stats.yaml").read_text())
    values["rms"] |= {"density": 7.0, "pressure": 9.0, "mask": 0.25}
    values["rms_delta"]["density"] = 1e-7
    (folder / "own.yaml").write_text(yaml.safe_dump(values))
    sim, data = naming(by_dataset, file.format(folder)), open_well(folder, "train")
    for binding in (sim.bind(data[0]).binding, sim.adapt(data, KEY).binding):
        assert [*scales(binding.channels[0]), binding.channels[1].std, binding.constants[0].std] == [7, 1e-7, 9, 0.25]


@pytest.mark.parametrize("file", [None, "absent.yaml", "/a/cluster/stats.yaml"])
def test_without_that_file_they_are_those_of_the_transformed_data(by_dataset, gas, file, caplog):
    sim, data = naming(by_dataset, file), open_well(gas, "test")[0]
    arrays = [Trajectory(data.fields, names=data.names, boundaries=data.boundaries)]
    for bound in (sim.bind(data), sim.adapt([data], KEY), sim.adapt(arrays, KEY)):
        density, pressure = bound.binding.channels[:2]
        np.testing.assert_allclose(scales(density), root_mean_squares(np.log10(data.fields[..., 0])), rtol=1e-5)
        np.testing.assert_allclose(scales(pressure), root_mean_squares(data.fields[..., 1]), rtol=1e-5)
    assert caplog.text.count("stand in") == (file is not None)


def test_a_transformed_constant_and_a_stride(by_dataset, gas, tmp_path):
    data = open_well(gas, "test")[0]
    described = {"names": ["pressure"], "boundaries": data.boundaries, "constant_names": ["density"]}
    write_well(tmp_path, data.fields[None, ..., 1:2], constant_fields=data.fields[0, ..., :1], **described)
    sim = naming(by_dataset, "stride_2.yaml")
    sim.binding = dataclasses.replace(sim.binding, time_stride=2)
    binding = sim.bind(open_well(tmp_path, "train")[0]).binding
    np.testing.assert_allclose(scales(binding.channels[0]), root_mean_squares(data.fields[..., 1], 2), rtol=1e-5)
    np.testing.assert_allclose(binding.constants[0].std, root_mean_squares(np.log10(data.fields[0, ..., 0]))[0], 1e-5)


def test_the_raw_fields_scales_never_stand_in(by_dataset, gas, tmp_path):
    folder = shutil.copytree(gas, tmp_path / "gas", ignore=shutil.ignore_patterns("train", "logged*"))
    with pytest.raises(InputError, match=r"no rms for log10\(density\).*logged_stats.yaml or a train split"):
        by_dataset.bind(open_well(folder, "test")[0])


def test_the_scales_survive_saving_and_exporting(by_dataset, gas, tmp_path):
    data = open_well(gas, "test")[0]
    bound = by_dataset.bind(data)
    save(by_dataset, tmp_path / "saved")
    assert load(tmp_path / "saved").bind(data).binding == bound.binding
    for name, sim in {"free": by_dataset, "bound": bound}.items():
        export(sim, tmp_path / name, allow_differences=True)
        assert convert(tmp_path / name).bind(data).binding == bound.binding
    loader = yaml.safe_load((tmp_path / "bound/extended_config.yaml").read_text())["data"]["module_parameters"]
    written = yaml.safe_load((tmp_path / loader["well_dataset_info"]["gas"]["normalization_path"]).read_text())
    density, _, velocity, _ = bound.binding.channels
    assert (written["rms"]["density"], written["rms_delta"]["velocity_z"]) == (density.std, velocity.delta_std)


def test_a_run_goes_on_with_the_scales_that_it_began_with(by_dataset, gas, tmp_path):
    data = list(open_well(gas, "train"))
    folder = RunFolder(tmp_path, TrainConfig(steps=2, batch=1), by_dataset, by_dataset.adapt(data, KEY), data)
    save(folder.start, folder.latest)
    description = json.loads((folder.latest / "model.json").read_text())
    description["binding"]["channels"][0]["std"] = 574.6
    (folder.latest / "model.json").write_text(json.dumps(description))
    assert folder.load_latest().binding.channels[0].std == 574.6


def test_of_several_datasets_one_is_found_by_its_path(gas, tmp_path):
    datasets = {"gas": None, "first": {}, "second": LOGGED | {"path": "/a/cluster/stars/"}}
    changes = {"data": {"module_parameters": {"well_dataset_info": datasets}}}
    sim = convert(write_run(tmp_path / "run", RUNS["walrus_by_dataset"], changes))
    assert find_dataset(sim.config, Trajectory(np.ones((1, 2, 1)), dataset="stars")).name == "second"


def loader(**values):
    return {"data": {"module_parameters": values}}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (loader(use_normalization=True), "use_normalization"),
        (loader(dataset_kws={"train": {"gas": {"pad_cartesian_data_to_d": 2}}}), "gas.pad_cartesian_data_to_d is 2"),
        (loader(inner_dataset_type={"_target_": "hydra.utils.get_class", "path": "my.Data"}), "inner_dataset_type"),
        (loader(well_dataset_info={"gas": {"crop": 2}}), "unknown key .*gas.crop.*--config"),
        (loader(transform={"_target_": "my.Blur"}), "my.Blur"),
        ({"data": {"transform": {"val": {"_target_": "Compose", "_args_": [RESIZE]}}}}, "transform.val.*Resize"),
        ({"trainer": {"revin": {"clip": 3}}}, "unknown key trainer.revin.clip"),
        ({"trainer": {"_target_": "my.LatentTrainer"}}, "trainer._target_"),
        ({"trainer": {"validation_one_step_ensemble_size": 4}, "model": {"jitter_patches": True}}, "average 4"),
        ({"model": {"processor": {"time_mixing": {"window": 2}}}}, "unknown key model.processor.time_mixing.window"),
    ],
)
def test_a_key_that_may_change_the_result_is_refused_by_name(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        convert(write_run(tmp_path / "run", RUNS["walrus_by_sample"], changes))


def test_a_section_is_required_even_if_all_its_keys_have_defaults(tmp_path):
    values = RUNS["walrus_by_sample"] | {"data": {"field_index_map_override": {"u": 3}}}
    with pytest.raises(InputError, match=r"data\.module_parameters is missing"):
        convert(write_run(tmp_path / "run", values))


def test_keys_that_change_no_forecast_pass(by_dataset, tmp_path):
    changes = loader(batch_size=2, max_dt_stride=5, well_dataset_info={"gas": {"include_filters": []}})
    changes["data"] |= {"transform": {"train": {"_target_": "the_well.data.augmentation.RandomRotation90", "p": 1.0}}}
    changes["model"] = {"static_axes": True, "encoder": {"_partial_": True, "groups": 12}}
    changes |= {"trainer": {"clip_gradient": 10, "validation_one_step_ensemble_size": 4}, "logger": {"wandb": True}}
    assert (
        convert(write_run(tmp_path / "run", settings(WALRUS, "Global", "delta"), changes)).config == by_dataset.config
    )


def test_a_poseidon_keeps_the_trainers_order_and_refuses_other_data(gas, tmp_path):
    data, values = open_well(gas, "test")[0], settings(POSEIDON, "MeanStdSamplewise", "delta")
    save(convert(write_run(tmp_path / "run", values)), tmp_path / "saved")
    sim, described = load(tmp_path / "saved"), {"constant_fields": data.constant_fields, "constant_names": ["mask"]}
    mixed = Trajectory(data.fields, names=["density", "velocity_x", "velocity_y", "pressure"], **described)
    assert sim.adapt([mixed], KEY).names == data.names
    with pytest.raises(InputError, match=r"takes 5 channels.*has 4 to forecast.*0 constant"):
        sim.bind(Trajectory(data.fields, names=data.names))
    with pytest.raises(InputError, match="does not resample"):
        rollout(sim, data.resized((16, 16)), 1)
    with pytest.raises(InputError, match="Walrus's trainer, which takes no lead_time"):
        convert(tmp_path / "run", lead_time=0.1)
    with pytest.raises(InputError, match="Only a bilinear Resize"):
        convert(write_run(tmp_path / "other", RUNS["poseidon_resized"], {"model": {"image_size": 16}}))


def test_channels_reorder_a_poseidon_and_a_binding_cannot_contradict_its_run(gas, tmp_path):
    run, data = write_run(tmp_path / "run", RUNS["poseidon_resized"]), open_well(gas, "train")
    names = ["pressure", "density", "velocity_x", "velocity_y", "mask"]
    usual, swapped = (convert(run, channels=order).bind(data[0]).binding.channels for order in (None, names))
    assert swapped == (usual[1], usual[0], *usual[2:])
    with pytest.raises(InputError, match="constant fields last"):
        convert(run, channels=names[::-1]).bind(data[0])
    binding = standardising_binding(data)
    for name, dataset, message in [
        ("MeanStdGlobal", LOGGED, "log10"),
        ("Samplewise", {}, "by itself"),
        ("Global", {}, "no mean"),
    ]:
        with pytest.raises(InputError, match=message):
            convert(write_run(tmp_path / name, settings(POSEIDON, name, "delta", dataset=dataset)), binding=binding)
