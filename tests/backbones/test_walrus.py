"""Walrus as a foundation model: binding to data, jitter, new fields, and retrofitting."""

import logging
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import yaml
from helpers import as_vector, edited_config, relative_error, seeded

from jaxretro import InputError, Trajectory, evaluate, load, open_well, retrofit, rollout, save, stream, train
from jaxretro.backbones.walrus.geometry import crop, pad, read_axes
from jaxretro.converters import convert
from jaxretro.core.observation import observe
from jaxretro.core.weights import named_arrays, with_arrays
from jaxretro.layers.building import configure
from jaxretro.training.batches import batches
from jaxretro.training.recipe import retrofit_config
from jaxretro.training.windows import TrainingWindows

NAMES = ("pressure", "velocity_x", "velocity_y")


def flow(names=NAMES, grid=(16, 16), frames=2, boundaries=("periodic", "wall"), **options):
    fields = 2 + 0.3 * seeded("flow", frames, *grid, len(names))
    return Trajectory(fields, names=names, boundaries=boundaries, **options)


@pytest.fixture(scope="module")
def small(walrus):
    """Few tokens and frames, with jitter."""
    return configure(walrus["periodic_2d"].sim, patch=4, history=2, jitter=True)


@pytest.fixture(scope="module")
def ensemble(small):
    return retrofit(small, key=jax.random.key(0))


def test_a_retrofit_with_no_modulation_is_the_deterministic_model(small, ensemble):
    arrays = named_arrays(ensemble)
    silent = with_arrays(ensemble, {name: jnp.zeros_like(arrays[name]) for name in arrays if "heads.output" in name})
    expected = rollout(small, flow(), 3)
    for member in rollout(silent, flow(), 3, members=2):
        assert relative_error(member, expected[0]) < 1e-6
    assert 1e-6 < relative_error(rollout(ensemble, flow(), 3, members=2)[1], expected[0]) < 1e-2


def test_jitter_follows_the_key_without_recompiling_and_members_share_it(small, ensemble):
    first = rollout(small, flow(), 3, key=jax.random.key(1))
    with jax.no_tracing():
        second = rollout(small, flow(), 3, key=jax.random.key(2))
    assert relative_error(second, first) > 1e-3
    members = rollout(ensemble, flow(), 3, noise=np.ones((3, 2, 32), np.float32), key=jax.random.key(1))
    assert relative_error(members[0], members[1]) < 1e-6


def test_streaming_and_an_outer_jit_give_the_same_forecast(small):
    expected = rollout(small, flow(), 3)
    assert relative_error(np.concatenate(list(stream(small, flow(), 3, chunk=1)), axis=1), expected) < 1e-5
    assert relative_error(jax.jit(lambda sim, history: rollout(sim, history, 3))(small, flow()), expected) < 1e-5


@pytest.mark.parametrize("periodic_jitter", ["axis", "patch"])
@pytest.mark.parametrize("boundary", ["periodic", "open"])
def test_jitter_makes_upstreams_shifts_and_cropping_undoes_them(small, boundary, periodic_jitter):
    history = flow(grid=(32, 16), boundaries=boundary)
    axes = read_axes(configure(small, patch=8, periodic_jitter=periodic_jitter).config, history)
    most = 3 if periodic_jitter == "patch" else 15 if boundary == "periodic" else 9
    assert set(jax.vmap(axes[0].roll)(jnp.arange(100)).tolist()) == set(range(-most, most + 1))
    fields, draws = jnp.asarray(history.fields), jnp.array([most, -2])
    np.testing.assert_array_equal(crop(pad(fields, axes, draws), axes, draws)[..., :3], fields)


def test_channels_are_matched_by_name_and_components_by_axis(small):
    expected, fields = rollout(small, flow(), 3), flow().fields
    reordered = Trajectory(fields[..., ::-1], names=NAMES[::-1], boundaries=flow().boundaries)
    assert relative_error(rollout(small, reordered, 3)[..., ::-1], expected) < 1e-5
    in_xz = flow(("pressure", "velocity_x", "velocity_z"), coordinates={"x": np.arange(16), "z": np.arange(16)})
    assert small.bind(in_xz).conditions(in_xz) == small.bind(flow()).conditions(flow())


@pytest.mark.parametrize(
    ("history", "changes", "message"),
    [
        (flow(("pressure", "salinity")), {}, "never seen the fields salinity"),
        (flow(constant_fields=np.ones((16, 16, 1)), constant_names=["depth"]), {}, "never seen the fields depth"),
        (flow(constant_fields=np.ones((16, 16, 1))), {}, "constant_names="),
        (Trajectory(flow().fields), {}, "names="),
        (flow(boundaries=None), {}, "boundaries="),
        (flow(grid=(64, 64)), {"patch": None}, "32, 128, 256, 384, 512, 768, 1024"),
        (flow(grid=(32, 32, 32), boundaries="open"), {"patch": None}, "16, 64, 128, 192"),
        (flow(grid=(16, 18)), {}, "multiples of 4x4"),
        (flow(("pressure",), grid=(32,), boundaries="open"), {}, "two or three axes"),
        (flow(frames=1), {}, "2 are needed"),
        (flow(), {"normalisation": "dataset"}, "stats.yaml"),
    ],
)
def test_data_that_does_not_fit_is_refused(small, history, changes, message):
    with pytest.raises(InputError, match=message):
        rollout(configure(small, **changes), history, 1)


def test_settings_that_the_weights_do_not_fit_are_refused(small, walrus):
    with pytest.raises(InputError, match="do not fit another width"):
        configure(small, width=64)
    with pytest.raises(InputError, match="normalisation cannot change"):
        configure(small.bind(flow()), normalisation="dataset")
    with pytest.raises(InputError, match="position embedding for 16x1x16"):
        rollout(configure(walrus["mixed_3d"].sim, patch=4), walrus["mixed_3d"].history, 1)
    with pytest.raises(InputError, match="takes no noise"):
        rollout(small, flow(), 1, noise=np.zeros((1, 1, 32)))


def test_field_transforms_follow_the_dataset_and_are_inverted(walrus, small, tmp_path):
    datasets = {"stars": {"field_transforms": {"density": "torch.log10"}, "step_downsample_factor": 0.4}}
    datasets["sound"] = {"field_transforms": {"density": "torch.zeros_like"}}
    rows = {"log10_density": 7, "zeros_like_density": 3}  # those of pressure and tracer
    changes = {"data": {"field_index_map_override": rows, "module_parameters": {"well_dataset_info": datasets}}}
    save(
        convert(edited_config(walrus["periodic_2d"].folder, tmp_path / "run", changes), jitter=True, patch=4),
        tmp_path / "c",
    )
    sim = load(tmp_path / "c").with_precision("highest")

    logged = np.concatenate([10 ** flow().fields[..., :1], flow().fields[..., 1:]], axis=-1)
    stars = Trajectory(logged, names=("density", *NAMES[1:]), boundaries=flow().boundaries, dataset="stars")
    forecast, expected = rollout(sim, stars, 3), rollout(small, flow(), 3)
    assert relative_error(forecast[..., 0], 10 ** expected[..., 0]) < 1e-4
    assert relative_error(forecast[..., 1:], expected[..., 1:]) < 1e-4
    assert (sim.bind(stars).history_length, configure(sim, history=3).bind(stars).history_length) == (2, 3)
    assert sim.bind(flow(("density",), dataset="other")).binding.channels[0].transform == "identity"
    with pytest.raises(InputError, match="takes its log10"):
        rollout(sim, Trajectory(-logged, names=stars.names, boundaries="open", dataset="stars"), 1)

    sound = flow(constant_fields=np.ones((16, 16, 1)), constant_names=["density"], dataset="sound", frames=6)
    bound = sim.bind(sound)
    context, _ = bound.encode(jax.device_put(observe(bound, sound, 6)))
    assert (context.tables.layout.rows[-1], np.abs(context.constants).max()) == (3, 0)


def test_dataset_normalisation_takes_its_scales_from_the_statistics_file(walrus, tmp_path):
    """With the history's own scales in the file, one step equals that of sample-wise normalisation."""
    case, fields = walrus["periodic_2d"], walrus["periodic_2d"].history.fields.astype(float)
    (tmp_path / "data/test").mkdir(parents=True)
    shutil.copy(case.file, tmp_path / "data/test")
    rms = {
        "rms": np.sqrt((fields**2).mean((0, 1, 2))),
        "rms_delta": np.sqrt((np.diff(fields, axis=0) ** 2).mean((0, 1, 2))),
    }
    stored = {kind: {"tracer": x[0], "pressure": x[1], "velocity": x[2:]} for kind in rms for x in [rms[kind].tolist()]}
    (tmp_path / "stats.yaml").write_text(yaml.safe_dump(stored))
    changes = {"trainer": {"revin": {"_target_": "walrus.trainer.normalization_strat.GlobalRevNormalization"}}}
    sim = convert(edited_config(case.folder, tmp_path / "run", changes), patch=16).with_precision("highest")
    history = open_well(tmp_path, "test")[0][:6]

    velocity = sim.bind(history).binding.channels[3]
    shared = [np.sqrt((values[2:] ** 2).sum() / 3) for values in rms.values()]
    np.testing.assert_allclose([velocity.std, velocity.delta_std], shared)
    scalars = Trajectory(fields[..., :2], names=history.names[:2], boundaries="periodic", dataset=history.dataset)
    changes = [rollout(each, scalars, 1)[0, 0] - fields[-1, ..., :2] for each in (sim, configure(case.sim, patch=16))]
    assert relative_error(*changes) < 1e-4


def test_predicting_the_state_scales_the_output_like_the_input(small):
    fields = flow().fields
    size, change = (np.sqrt((x**2).mean((0, 1, 2), keepdims=True)) for x in (fields, np.diff(fields, axis=0)))
    increment = rollout(small, flow(), 3)[0, :1] - fields[-1:]
    assert relative_error(rollout(configure(small, output="state"), flow(), 1)[0], increment / change * size) < 1e-4


def test_new_rows_leave_known_fields_as_they_were(small):
    grown = small.adapt([flow((*NAMES, "salinity"))], jax.random.key(0))
    assert (grown.config.rows, small.config.rows) == (10, 9)
    grown.binding = small.binding
    assert relative_error(rollout(grown, flow(), 3), rollout(small, flow(), 3)) < 1e-5


def test_retrofitting_on_unseen_fields_and_mixed_boundaries(ensemble, tmp_path, caplog):
    names = ("pressure", "salinity", "current_x", "current_y")
    data = [flow(names, frames=4), flow(names, frames=6, boundaries="periodic")]
    config = {"steps": 12, "batch": 1, "members": 2, "weight_decay": 0.1, "noise_rate": 1e-3, "backbone_rate": 1e-3}
    with caplog.at_level(logging.INFO, "jaxretro"):
        trained = train(ensemble, data, config, out=tmp_path)
    assert "never seen: salinity, current_x, current_y, current_z" in caplog.text

    before, after = named_arrays(ensemble), named_arrays(load(tmp_path))
    assert np.abs(after["network.ends.in_2d.debed_bias"][9:12]).min() > 0
    np.testing.assert_array_equal(after["network.ends.in_3d.embed_inner"], before["network.ends.in_3d.embed_inner"])
    moments = (tmp_path / "checkpoints/12/optimizer/_METADATA").read_text()
    assert ("in_2d" in moments, "in_3d" in moments) == (True, False)
    np.testing.assert_array_equal(as_vector(train(ensemble, data, config, out=tmp_path)), as_vector(trained))
    with pytest.raises(InputError, match="lacks the fields salinity"):
        rollout(trained, flow(), 1)


def test_a_batch_never_mixes_boundary_types_and_resuming_is_a_seek(small):
    data = [flow(frames=4), flow(frames=8, boundaries="periodic"), flow(frames=4)]
    data[1] = Trajectory(-data[1].fields, names=NAMES, boundaries="periodic")
    windows = TrainingWindows(small.bind(data[0]), data)
    whole = list(batches(windows, 3, 0, range(40)))
    periodic = [batch.window.conditions.layout.axes[1].periodic for batch in whole]
    assert all(((batch.window.fields < 0) == kind).all() for batch, kind in zip(whole, periodic, strict=True))
    assert 0.4 < np.mean(periodic) < 0.8
    np.testing.assert_array_equal(as_vector(list(batches(windows, 3, 0, range(17, 20)))), as_vector(whole[17:20]))


def test_drop_path_keeps_the_mean_and_members_share_the_time_branchs(small):
    network = configure(small, drop_path=0.5).network
    time, space = network._draw_paths(jax.random.split(jax.random.key(0), 2000), members=3, frames=2)
    assert (time.shape, space.shape) == ((2, 2000, 1, 2), (2, 2000, 3, 2))
    np.testing.assert_array_equal(space[0], 1)
    np.testing.assert_array_equal(np.unique(space[1]), [0, 2])
    assert np.abs(np.corrcoef(space[1].reshape(2000, -1).T) - np.eye(6)).max() < 0.1
    assert float(time.mean()) == pytest.approx(1, abs=0.03)


def test_evaluation_binds_a_foundation_model(small):
    scores = evaluate({"base": small}, [flow(frames=5)], members=2).scores
    assert list(scores.field) == list(NAMES)
    assert np.isfinite(scores.crps).all()
    np.testing.assert_array_equal(small.targets(flow(frames=5), start=2, steps=3), flow(frames=5).fields[2:])


def test_the_defaults_are_table_5s(small):
    config, shear = (retrofit_config(small, name, []) for name in ("rayleigh_benard", "shear_flow"))
    assert (config.steps, config.batch, config.members, config.clip, config.eps) == (50 * 2000, 2, 4, 10, 1e-10)
    assert (config.backbone_rate, config.noise_rate, shear.backbone_rate, shear.noise_rate) == (5e-5, 1e-4, 1e-4, 5e-4)
