import json
import pickle
import shutil
import tracemalloc

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import DATA, Extrapolator, random_walks
from the_well.data import WellDataset
from the_well.data.normalization import ZScoreNormalization

from jaxretro import InputError, Trajectory, open_well, standardising_binding, write_well
from jaxretro.core.scales import KINDS, compute_statistics, training_statistics
from jaxretro.core.trajectory import Boundary
from jaxretro.data.simulation import SimulationConfig, simulate
from jaxretro.data.systems import SYSTEMS
from jaxretro.data.writer import write_well_file
from jaxretro.training.batches import batches
from jaxretro.training.windows import TrainingWindows

WELL = DATA / "well"
DATASETS = sorted(path.parent.name for path in WELL.glob("*/case.json"))
QUIRKS = json.loads((WELL / "quirks/cases.json").read_text())


def read_statistics(path):
    return training_statistics(open_well(path, "train"))


def normalised(fields, names, statistics, kind):
    if kind is None or fields is None:
        return fields
    mean, std, rms = (np.array([statistics[key][name] for name in names]) for key in ("mean", "std", "rms"))
    return (fields - mean) / np.maximum(std, 1e-4) if kind.startswith("ZScore") else fields / np.maximum(rms, 1e-4)


@pytest.mark.parametrize("name", DATASETS)
def test_miniature_datasets_read_as_recorded(name):
    case, expected = json.loads((WELL / name / "case.json").read_text()), np.load(WELL / name / "expected.npz")
    for split, facts in case["splits"].items():
        data = open_well(WELL / name, split)
        assert [file.path.name for file in data.files] == facts["files"]
        assert [len(trajectory) for trajectory in data] == np.repeat(
            facts["n_frames"], facts["n_trajectories"]
        ).tolist()
        assert (data.name, list(data.grid)) == (case["dataset_name"], case["spatial_resolution"])
        assert (list(data.names), list(data.constant_names)) == (case["field_names"], case["constant_field_names"])
        assert list(data[0].scalars) == case["constant_scalar_names"]
    grid = np.stack(np.meshgrid(*data[0].coordinates.values(), indexing="ij"), axis=-1)
    np.testing.assert_array_equal(grid, expected["space_grid"])

    for read, recipe in case["reads"].items():
        if "transform" in recipe["arguments"]:
            continue  # flips and rolls are augmentation, which is no part of reading
        data, facts = open_well(WELL / name, recipe["split"]), case["splits"][recipe["split"]]
        stride, kind = recipe["arguments"].get("min_dt_stride", 1), recipe["arguments"].get("normalization_type")
        statistics, tolerance = read_statistics(WELL / name), 1e-5 if kind else 0
        for window in recipe["windows"]:
            prefix = f"{read}.{window['index']}."
            want = {key.removeprefix(prefix): expected[key] for key in expected if key.startswith(prefix)}
            index = sum(facts["n_trajectories"][: facts["files"].index(window["file"])]) + window["trajectory"]
            fields = np.concatenate([want["input_fields"], want["output_fields"]])
            got = data[index][window["first_frame"] :: stride][: len(fields)]
            np.testing.assert_allclose(
                normalised(got.fields, got.names, statistics, kind), fields, tolerance, tolerance
            )
            if got.constant_names:
                constants = normalised(got.constant_fields, got.constant_names, statistics, kind)
                np.testing.assert_allclose(constants, want["constant_fields"], tolerance, tolerance)
            np.testing.assert_array_equal(list(got.scalars.values()), want.get("constant_scalars", []))
            np.testing.assert_array_equal(got.boundaries, want["boundary_conditions"])
            times = np.concatenate([want["input_time_grid"], want["output_time_grid"]])
            np.testing.assert_array_equal(got.time - got.time[0], times)


def assert_reads_as_the_well(path):
    theirs = WellDataset(path=str(path / "data/train"), n_steps_input=2, n_steps_output=1)
    windows = [trajectory[i : i + 3] for trajectory in open_well(path, "train") for i in range(len(trajectory) - 2)]
    assert len(windows) == len(theirs)
    for index, window in enumerate(windows):
        item = theirs[index]
        np.testing.assert_array_equal(window.fields, np.concatenate([item["input_fields"], item["output_fields"]]))
        if window.constant_names:
            np.testing.assert_array_equal(window.constant_fields, item["constant_fields"])
        if window.scalars:
            np.testing.assert_array_equal(list(window.scalars.values()), item["constant_scalars"])
    return windows[-1], item


@pytest.mark.filterwarnings("ignore:Only axis-aligned")
@pytest.mark.parametrize("name", DATASETS)
def test_every_window_equals_the_wells_own(name):
    assert_reads_as_the_well(WELL / name)


def open_quirk(case):
    path = WELL / "quirks" / case["path"]
    return open_well(path) if path.is_file() else open_well(path, "train")


@pytest.mark.parametrize("case", [c for c in QUIRKS["cases"] if c["outcome"] != "error"], ids=lambda case: case["id"])
def test_files_as_people_write_them_load(case, caplog):
    data, facts, expected = open_quirk(case), QUIRKS["results"][case["result"]], np.load(WELL / "quirks/expected.npz")
    assert [len(trajectory) for trajectory in data] == facts["n_frames"]
    for index, trajectory in enumerate(data):
        prefix = f"{case['result']}.{index}."
        assert (list(trajectory.names), list(trajectory.scalars)) == (
            facts["field_names"],
            facts["constant_scalar_names"],
        )
        assert trajectory.fields.dtype == np.float32
        np.testing.assert_array_equal(trajectory.boundaries, facts["boundary_codes"])
        for name in ("fields", "constant_fields", "time"):
            np.testing.assert_array_equal(getattr(trajectory, name), expected[prefix + name])
        np.testing.assert_array_equal(list(trajectory.scalars.values()), expected.get(prefix + "constant_scalars", []))
    assert bool(caplog.text) == (case["outcome"] == "loads_with_warning")
    assert all(word in caplog.text for word in case.get("message_names", []))


@pytest.mark.parametrize("case", [c for c in QUIRKS["cases"] if c["outcome"] == "error"], ids=lambda case: case["id"])
def test_broken_files_are_refused_by_name(case):
    with pytest.raises(InputError) as error:
        [trajectory.fields for trajectory in open_quirk(case)]
    assert all(word in str(error.value) for word in case["message_names"])


@pytest.mark.parametrize("name", ["no_stats", "stats_without_deltas"])
def test_missing_statistics_are_computed(name):
    actual, expected = read_statistics(WELL / "quirks" / name), read_statistics(WELL / "quirks/clean")
    for kind in KINDS:
        assert actual[kind] == pytest.approx(expected[kind], rel=1e-4, abs=1e-6)


def test_a_statistics_file_is_completed_field_by_field(tmp_path):
    path = shutil.copytree(WELL / "quirks/clean", tmp_path / "data")
    (path / "stats.yaml").write_text("mean: {pressure: 1e-1}\nrms:\n")
    statistics, computed = read_statistics(path), compute_statistics(open_well(path, "train"))
    assert statistics == computed | {"mean": computed["mean"] | {"pressure": 0.1}}


def test_statistics_do_not_depend_on_how_much_is_read_at_once(monkeypatch):
    data = open_well(WELL / "viscoelastic_instability", "train")
    whole = compute_statistics(data)
    monkeypatch.setattr("jaxretro.core.spans._READ_VALUES", 3 * 8 * 4 * 8)
    for kind, values in compute_statistics(data).items():
        assert values == pytest.approx(whole[kind], rel=1e-9, abs=1e-12)


@pytest.mark.parametrize("grid", [(5,), (5, 3), (4, 3, 2)])
def test_written_files_read_back_here_and_upstream(tmp_path, grid):
    rng, axes = np.random.default_rng(0), len(grid)
    fields = {name: rng.normal(size=(2, 4, *grid, *[axes] * order)) for order, name in enumerate(["p", "v", "C"])}
    boundaries = ((Boundary.WALL, Boundary.OPEN), *[(Boundary.PERIODIC,) * 2] * (axes - 1))
    coordinates = {axis: np.arange(size) for axis, size in zip("xyz", grid, strict=False)}
    path = tmp_path / "data/train/a.hdf5"
    write_well_file(
        path, "a", fields, time=np.arange(4), coordinates=coordinates, boundaries=boundaries, scalars={"k": 2}
    )
    expected = np.concatenate([field[1].reshape(4, *grid, -1) for field in fields.values()], axis=-1)
    np.testing.assert_array_equal(open_well(path)[1].fields, expected.astype(np.float32))
    window, item = assert_reads_as_the_well(tmp_path)
    assert window.boundaries == boundaries
    np.testing.assert_array_equal(item["boundary_conditions"], boundaries)


def test_only_the_window_is_read(tmp_path):
    path = tmp_path / "long.hdf5"
    shutil.copyfile(WELL / "quirks/single_file/run_0.hdf5", path)
    with h5py.File(path, "a") as file:
        for key in ("t0_fields/temperature", "t0_fields/pressure", "t1_fields/velocity", "dimensions/time"):
            attributes, shape = dict(file[key].attrs), file[key].shape
            del file[key]
            shape = (2, 100_000, *shape[2:]) if len(shape) > 1 else (100_000,)
            file.create_dataset(key, shape, "f4", chunks=True, fillvalue=1).attrs.update(attributes)
    tracemalloc.start()
    window = open_well(path)[1][50_000:][:6:2].fields
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    np.testing.assert_array_equal(window, np.ones((3, 6, 4, 4)))
    assert peak < 100_000 * window[0].nbytes / 10


def test_a_dataset_that_has_been_read_can_go_to_another_process():
    data = open_well(WELL / "shear_flow", "train")
    np.testing.assert_array_equal(data[1].fields, pickle.loads(pickle.dumps(data))[1].fields)


def test_splits_are_never_guessed():
    with pytest.raises(InputError, match="needs a split; it has train, valid, test"):
        open_well(WELL / "shear_flow")
    with pytest.raises(InputError, match="has no split 'test'"):
        open_well(WELL / "quirks/clean", "test")
    with pytest.raises(InputError, match="has no splits"):
        open_well(WELL / "quirks/single_file", "test")


def test_trajectory_takes_boundaries_in_any_form_and_keeps_the_order_of_scalars():
    trajectory = Trajectory(np.zeros((4, 3, 2, 1)), boundaries=["Periodic", (0, "open")], scalars={"b": 1, "a": 2})
    passed = jax.jit(lambda trajectory: trajectory[1:])(trajectory)
    assert (len(passed), passed.boundaries, list(passed.scalars)) == (3, ((2, 2), (0, 1)), ["b", "a"])


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((4, 3), {}, "time, \\*space, channel"),
        ((4, 3, 2), {"names": ["a"]}, "2 different names"),
        ((4, 3, 2), {"boundaries": ["wall", "wall"]}, "each of 1 axes"),
        ((4, 3, 2), {"boundaries": ["sticky"]}, "sticky"),
        ((4, 3, 2), {"scalars": {"Re": [1, 2]}}, "Re"),
    ],
)
def test_trajectory_refuses_an_inconsistent_description(shape, options, message):
    with pytest.raises(InputError, match=message):
        Trajectory(np.zeros(shape), **options)


def test_batches_follow_from_the_seed_and_the_step():
    data = [*random_walks(2, frames=9), *random_walks(1, frames=6, seed=1)]
    windows = TrainingWindows(Extrapolator(time_stride=2), data)

    def read(seed, steps, size=4):
        return np.stack([batch.window.fields for batch in batches(windows, size, seed, steps)])

    whole = read(0, range(6))
    np.testing.assert_array_equal(read(0, range(4, 6)), whole[4:])
    np.testing.assert_array_equal(read(0, range(4), size=1)[:, 0], whole[0])
    assert not np.array_equal(read(1, range(6)), whole)
    every = {walk.fields[i : i + 5 : 2].tobytes() for walk in data for i in range(len(walk) - 4)}
    first, second = ([window.tobytes() for window in epoch] for epoch in whole.reshape(2, 12, 3, 6, 1))
    assert set(first) == set(second) == every
    assert first != second


def test_simulated_flow_is_a_well_dataset_with_distinct_trajectories(tmp_path):
    simulate("kolmogorov", tmp_path, SimulationConfig(train=2, valid=2, test=2, frames=5, test_frames=5, grid=16))
    _, item = assert_reads_as_the_well(tmp_path)
    np.testing.assert_array_equal(item["boundary_conditions"], 2)
    frames = np.stack([t.fields for split in ("train", "valid", "test") for t in open_well(tmp_path, split)])
    assert read_statistics(tmp_path)["std"]["vorticity"] == pytest.approx(frames[:2].std(), rel=1e-5)
    assert np.abs(frames.mean(axis=(2, 3))).max() < 1e-3  # vorticity on a torus
    assert (np.corrcoef(frames.reshape(6, -1)) - np.eye(6)).max() < 0.9


def test_simulated_slopes_are_a_vector_field_whose_parameter_varies(tmp_path):
    simulate("kuramoto_sivashinsky", tmp_path, SimulationConfig(train=3, valid=0, test=0, frames=3))
    window, _ = assert_reads_as_the_well(tmp_path)
    assert window.names == ("slope_x", "slope_y")
    assert len({float(trajectory.scalars["instability"]) for trajectory in open_well(tmp_path, "train")}) == 3
    # A gradient has no curl, unless components or axes were swapped.
    along_x, along_y = np.moveaxis(np.fft.fft2(window.fields[0], axes=(0, 1)), -1, 0)
    k = np.fft.fftfreq(32)
    assert np.linalg.norm(k[None] * along_x - k[:, None] * along_y) < 0.01 * np.linalg.norm(k[None] * along_x)


def test_nearby_flame_fronts_part_within_the_scored_frames():
    system = SYSTEMS["kuramoto_sivashinsky"]
    calmest = {scalar: low for scalar, (low, _) in system.ranges.items()}

    @jax.jit
    def growth(key, other):
        advance = system.frame_stepper(calmest)

        def after(frames, state):
            return jax.lax.fori_loop(0, frames, lambda _, state: advance(state), state)

        state, error = after(system.spin_up_frames, system.start(key)), 1e-3 * system.start(other)
        first, second = jax.lax.map(lambda x: system.observe(after(20, x)), jnp.stack([state, state + error]))
        return (first - second).std() / system.observe(error).std()

    assert 10 < growth(*jax.random.split(jax.random.key(0))) < np.inf


def test_own_arrays_become_a_dataset_that_both_readers_open(tmp_path):
    rng = np.random.default_rng(0)
    train, test = rng.normal(size=(3, 5, 6, 4, 7)), [rng.integers(9, size=(frames, 6, 4, 7)) for frames in (3, 4)]
    names, depth = ["v_y", "C_xx", "C_yx", "C_xy", "C_yy", "v_x", "p"], rng.normal(size=(6, 4, 1))
    write_well(
        tmp_path,
        {"train": train, "valid": jnp.asarray(train[:1], jnp.bfloat16), "test": test},
        names=names,
        boundaries=["periodic", ("wall", "open")],
        scalars={"Re": {"train": [1, 2, 3], "valid": 4, "test": [5, 6]}, "Pr": 0.5},
        time={"train": 0.25, "valid": np.arange(5) ** 2, "test": 2},
        constant_fields=depth,
        constant_names=["depth"],
        dataset_name="mine",
    )
    window, item = assert_reads_as_the_well(tmp_path)
    assert window.names == ("p", "v_x", "v_y", "C_xx", "C_xy", "C_yx", "C_yy")
    assert (window.dataset.name, window.scalars, list(window.time)) == ("mine", {"Re": 3, "Pr": 0.5}, [0.5, 0.75, 1])
    np.testing.assert_array_equal(item["boundary_conditions"], [[2, 2], [0, 1]])
    np.testing.assert_array_equal(window.constant_fields, depth.astype(np.float32))
    assert [list(open_well(tmp_path, split)[0].time[:3]) for split in ("valid", "test")] == [[0, 1, 4], [0, 2, 4]]
    order = [names.index(name) for name in window.names]
    for split, arrays in {"train": train, "valid": train[:1].astype(jnp.bfloat16), "test": test}.items():
        for trajectory, array in zip(open_well(tmp_path, split), arrays, strict=True):
            np.testing.assert_array_equal(trajectory.fields, array[..., order].astype(np.float32))
    theirs = WellDataset(
        path=str(tmp_path),
        normalization_path="stats.yaml",
        well_split_name="train",
        use_normalization=True,
        normalization_type=ZScoreNormalization,
    )
    assert theirs[0]["input_fields"][0, 0, 0, 0] == pytest.approx(
        (train[0, 0, 0, 0, -1] - train[..., -1].mean()) / train[..., -1].std(), rel=1e-4
    )
    with pytest.raises(InputError, match="already exists"):
        write_well(tmp_path, test, names=names, boundaries=["wall", "wall"])


def test_trajectories_are_written_with_all_that_describes_them(tmp_path):
    data = open_well(WELL / "rayleigh_benard", "train")
    loads = {"load": np.arange(len(data[0]))}
    extra = Trajectory(data[0].fields, names=data.names, boundaries="wall", varying_scalars=loads)
    for name, trajectories in {"copy": data, "extra": [extra]}.items():
        write_well(tmp_path / name, trajectories)
        for written, given in zip(open_well(tmp_path / name, "train"), trajectories, strict=True):
            assert (written.names, written.boundaries) == (given.names, given.boundaries)
            for part in ("fields", "scalars", "varying_scalars", *(("time", "coordinates") if name == "copy" else ())):
                np.testing.assert_equal(getattr(written, part), getattr(given, part))


def test_a_copy_keeps_its_datasets_name(tmp_path):
    def written(folder, *datasets, **options):
        data = [Trajectory(FLOW[0], names=["u"], boundaries="wall", dataset=name) for name in datasets]
        write_well(tmp_path / folder, data, **options)
        return open_well(tmp_path / folder, "train").name

    assert written("copy", "shear_flow", "shear_flow") == "shear_flow"
    assert written("unnamed", "") == "unnamed"
    with pytest.raises(InputError, match="'a', 'b'; pass dataset_name="):
        written("mixed", "a", "b")
    assert written("mixed", "a", "b", dataset_name="both") == "both"


def test_a_binding_restores_the_order_that_a_dataset_changes(tmp_path, caplog):
    array, names = np.random.default_rng(0).normal([1, 2, 3], size=(1, 3, 4, 4, 3)), ["v_x", "v_y", "p"]
    write_well(tmp_path / "kept", array, names=["p", "v_x", "v_y"], boundaries=["wall", "wall"])
    assert not caplog.text
    write_well(tmp_path / "changed", array, names=names, boundaries=["wall", "wall"])
    assert "The Well's order: p, v_x, v_y" in caplog.text
    data = open_well(tmp_path / "changed", "train")
    binding = standardising_binding(data, names=names)
    expected = (array[0] - array.mean(axis=(0, 1, 2, 3))) / array.std(axis=(0, 1, 2, 3))
    np.testing.assert_allclose(binding.normalise(binding.select(data[0])), expected, atol=1e-5)
    for wrong in (["v_x", "q"], ["p", "p"], "p"):
        with pytest.raises(InputError, match="different channels among p, v_x, v_y"):
            standardising_binding(data, names=wrong)


def test_a_memory_map_is_written_a_few_frames_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxretro.core.spans._READ_VALUES", 2**14)
    array = np.lib.format.open_memmap(tmp_path / "big.npy", "w+", np.float64, (1, 250, 64, 64, 1))
    array[0] = np.arange(250).reshape(-1, 1, 1, 1)
    tracemalloc.start()
    write_well(tmp_path / "big", array, names=["u"], boundaries=["wall", "wall"])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < array.nbytes / 4
    np.testing.assert_array_equal(open_well(tmp_path / "big", "train")[0].fields, array[0])


FLOW = np.ones((2, 3, 4, 5, 1))


@pytest.mark.parametrize(
    ("data", "changes", "message"),
    [
        (FLOW[0], {}, r"use \[array\]"),
        (FLOW[..., 0], {}, "add the channel axis"),
        (np.moveaxis(FLOW, -1, 2), {}, "moveaxis"),
        (FLOW, {"boundaries": "periodic"}, "one entry for each"),
        (FLOW, {"boundaries": ["wall", ("periodic", "wall")]}, "one end only"),
        (FLOW, {"names": None}, "pass names="),
        (FLOW, {"names": ["du/dt"]}, "no slash"),
        (FLOW, {"dataset_name": "../up"}, "no slash"),
        (FLOW, {"scalars": {"u": 1}}, "u would name two things"),
        (FLOW, {"scalars": {"k": [1, 2, 3]}}, "each of the 2 train"),
        ({"train": FLOW, "test": FLOW}, {"scalars": {"k": [1, 2]}}, "by split"),
        (FLOW, {"time": [0, 1, 1]}, "time must rise"),
        (FLOW, {"coordinates": {"x": np.arange(5), "y": np.arange(4)}}, "4x5 grid"),
        (FLOW, {"coordinates": [np.arange(4), np.arange(5)]}, "by its name"),
        (FLOW, {"time": {"test": 1}}, "time is given for test"),
        (FLOW, {"constant_fields": np.ones((4, 5)), "constant_names": ["mask"]}, "add the channel axis"),
        ({"val": FLOW}, {}, "train, valid, test"),
        ({"train": FLOW, "test": FLOW[:0]}, {}, "no trajectories"),
        ({"train": FLOW, "test": FLOW[:, :, 1:]}, {}, "grids differ"),
        ({"train": FLOW, "test": 1e300 * FLOW}, {}, "trajectory 0 of the test split: u .* too large"),
        (np.ma.masked_equal(FLOW, 1), {}, "missing"),
        (1j * FLOW, {}, "real numbers"),
        ([[[1], [1, 2]]], {}, "unequal lengths"),
        ([Trajectory(FLOW[0])], {}, "describe themselves"),
    ],
)
def test_unclear_arrays_are_refused_and_leave_nothing(tmp_path, data, changes, message):
    with pytest.raises(InputError, match=message):
        write_well(tmp_path / "mine", data, **{"names": ["u"], "boundaries": ["wall", "wall"]} | changes)
    assert not list(tmp_path.iterdir())
