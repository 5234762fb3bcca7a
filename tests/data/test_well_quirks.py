"""Files that The Well's own reader opens, and refusals that say where to look."""

import shutil

import h5py
import numpy as np
import pytest
from the_well.data import WellDataset

from jaxretro import InputError, open_well, standardising_binding, write_well
from jaxretro.cli.inspection import Problem, inspect_path

FIELDS = np.random.default_rng(0).normal(size=(2, 5, 6, 4, 3)).astype(np.float32)
P, V = FIELDS[..., 0], FIELDS[..., 1:]
NAMES = ("p", "v_x", "v_y")
WALLS = "boundary_conditions/y_wall"


@pytest.fixture
def folder(tmp_path):
    write_well(tmp_path / "set", FIELDS, names=NAMES, boundaries=["periodic", "wall"], scalars={"k": [1, 2]}, time=0.5)
    return tmp_path / "set"


def edit(folder, key, values=None, **attributes):
    """Replaces or adds an array in the last file, or only changes attributes; None removes one."""
    with h5py.File(max(folder.glob("data/*/*")), "r+") as file:
        if values is not None:
            group, name = key.rsplit("/", 1)
            if key in file:
                attributes = dict(file.pop(key).attrs) | attributes
            else:
                file[group].attrs["field_names"] = [*file[group].attrs["field_names"], name]
            file[key] = values
        for name, value in attributes.items():
            if value is None:
                del file[key].attrs[name]
            else:
                file[key].attrs[name] = value


def opened(folder):
    """Its last trajectory, whose first frames are those that The Well's reader gives."""
    ours, theirs = (
        open_well(folder, "train")[-1],
        WellDataset(path=str(folder / "data/train"), boundary_return_type=None),
    )
    item = theirs[len(theirs) - theirs.n_windows_per_trajectory[-1]]
    np.testing.assert_array_equal(ours[:1].fields, item["input_fields"])
    return ours


@pytest.mark.parametrize("times", [4, 6, 9])
def test_a_time_axis_of_another_length(folder, times):
    edit(folder, "dimensions/time", 1.7e9 + 10.0 * np.arange(times))
    trajectory = opened(folder)
    np.testing.assert_array_equal(trajectory.fields, FIELDS[1, :times])
    np.testing.assert_array_equal(trajectory.time - 1.7e9, [0, 10, 20, 30, 40][:times])


@pytest.mark.parametrize(
    ("points", "expected"),
    [(np.arange(7), np.arange(6) + 0.5), (np.ones(12), np.arange(6)), (np.arange(12).reshape(2, 6), np.arange(6, 12))],
)
def test_cell_edges_stale_coordinates_and_a_grid_for_each_trajectory(folder, points, expected):
    edit(folder, "dimensions/x", np.float32(points), sample_varying=points.ndim > 1)
    np.testing.assert_array_equal(opened(folder).coordinates["x"], expected)


def test_a_third_component_a_name_twice_and_axes_in_one_word(folder):
    edit(folder, "t1_fields/v", FIELDS)
    edit(folder, "t0_fields/v_x", P, sample_varying=True, time_varying=True, dim_varying=[True, True])
    edit(folder, "dimensions", spatial_dims="xy")
    assert opened(folder).names == ("p", "t0_v_x", "v_x", "v_y", "v_z")


def test_scalars_that_are_not_one_number_are_left_out_by_name(folder, caplog):
    flags = {"sample_varying": False, "time_varying": False}
    edit(folder, "scalars/collision", "bgk", **flags)
    edit(folder, "scalars/gravity", [0, 0, 9.8], **flags)
    edit(folder, "scalars/k", [[1], [2]])
    edit(folder, "scalars/load", np.arange(6), **flags | {"time_varying": True})
    trajectory = open_well(folder, "train")[1]
    np.testing.assert_equal((trajectory.scalars, trajectory.varying_scalars), ({"k": 2}, {"load": np.arange(5)}))
    assert "/scalars/collision holds text" in caplog.text
    assert "/scalars/gravity has shape 3" in caplog.text


@pytest.mark.parametrize(
    ("mask", "varies", "expected"),
    [(np.tile([1, 0, 0, 0], (6, 1)), False, [(0, 1), (0, 1)]), ([[1, 0, 0, 1], [0, 0, 0, 1]], True, [(0, 0), (1, 0)])],
)
def test_masks_of_the_whole_grid_or_of_each_trajectory(folder, mask, varies, expected):
    edit(folder, f"{WALLS}/mask", mask)
    edit(folder, WALLS, sample_varying=varies)
    assert [trajectory.boundaries[1] for trajectory in open_well(folder, "train")] == expected


def test_a_file_with_a_field_and_a_scalar_of_its_own(folder):
    shutil.copyfile(next(folder.glob("data/train/*")), folder / "data/train/z.h5")
    edit(folder, "t0_fields/q", 2 * P, sample_varying=True, time_varying=True, dim_varying=[True, True])
    edit(folder, "scalars/seed", 3, sample_varying=False, time_varying=False)
    first, _, _, last = open_well(folder, "train")
    assert (first.names, last.names, list(last.scalars)) == (NAMES, (*NAMES, "q"), ["k", "seed"])
    np.testing.assert_array_equal(last.fields[..., -1], 2 * P[1])
    assert any("lacks q, seed" in line for line in inspect_path(folder, True) if isinstance(line, Problem))


@pytest.mark.parametrize("name", ["val", "validation"])
def test_the_validation_split_under_its_other_names(folder, name):
    for copy in (name, "extra"):
        shutil.copytree(folder / "data/train", folder / "data" / copy)
    for data in (open_well(folder, "valid"), open_well(folder, name), open_well(folder / "data" / name)):
        assert (data.files[0].path.parent.name, data.origin.root) == (name, folder)
    assert f"Left out, as it is no split: {folder / 'data/extra'}" in inspect_path(folder, False)


@pytest.mark.parametrize(
    ("key", "values", "attributes", "message"),
    [
        ("t0_fields/p", None, {"time_varying": None}, "/t0_fields/p lacks the attribute time_varying"),
        ("t0_fields/p", None, {"time_varying": [1, 0]}, "time_varying of /t0_fields/p cannot be read"),
        ("t0_fields", None, {"field_names": ["q"]}, "/t0_fields/q is missing"),
        ("t0_fields/p", 1j * P, {}, "/t0_fields/p holds complex64"),
        ("t1_fields/v", np.moveaxis(V, -1, 2), {}, "a frame of /t1_fields/v has shape 2x6x4"),
        ("dimensions/time", ["noon"] * 5, {}, "/dimensions/time holds text"),
        ("dimensions/time", 0.5, {}, "/dimensions/time has shape a scalar"),
        ("/", None, {"n_trajectories": "many"}, "n_trajectories cannot be read"),
        (WALLS, None, {"bc_type": "slip"}, f"bc_type of /{WALLS} .*'slip'"),
        (WALLS, None, {"associated_dims": ["r"]}, f"/{WALLS} spans r"),
    ],
)
def test_a_refusal_names_the_file_the_place_and_the_cause(folder, key, values, attributes, message):
    edit(folder, key, values, **attributes)
    with pytest.raises(InputError, match=f"set_00000000.hdf5: .*{message}"):
        open_well(folder, "train")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("std: {p: -1}", "the std of p is -1, but must be finite and not negative"),
        ("mean: {v: [0, .nan]}", "the mean of v is .*nan.*, but must be finite"),
        ("rms_delta: {v: [1, [2]]}", "the rms_delta of v is .*, but must be one number, or 2"),
        ("std: {p: wide}", "the std of p is wide"),
        ("std: 2", "std should hold"),
        ("std: {p: 1, p: 2}", "p"),
    ],
)
def test_bad_statistics_are_refused_and_reported(folder, text, message):
    (folder / "stats.yaml").write_text(text)
    with pytest.raises(InputError, match=f"stats.yaml.*{message}"):
        standardising_binding(open_well(folder, "train"))
    assert sum(isinstance(line, Problem) for line in inspect_path(folder, False)) == 1


@pytest.mark.parametrize(("text", "expected"), [("", V.std(axis=(0, 1, 2, 3))), ("std: {v: 2}", 2)])
def test_an_empty_statistics_file_and_one_number_for_a_vector(folder, text, expected):
    (folder / "stats.yaml").write_text(text)
    channels = standardising_binding(open_well(folder, "train")).channels
    np.testing.assert_allclose([channel.std for channel in channels[1:]], expected, rtol=1e-5)
