import itertools

import jax
import numpy as np
import pytest
from helpers import DATA, Extrapolator, seeded

from jaxretro import InputError, Trajectory, open_well
from jaxretro.core.scales import compute_statistics, training_statistics
from jaxretro.core.symmetries import Symmetries
from jaxretro.core.trajectory import Origin
from jaxretro.data.augmentation import augmentation_for, describe_symmetries
from jaxretro.data.symmetry import Symmetry
from jaxretro.data.symmetry_check import contradictions
from jaxretro.training.batches import batches
from jaxretro.training.windows import TrainingWindows


def with_derivatives(potential, **described):
    """A scalar, its gradient, and a tensor that is not symmetric, all by periodic central differences."""
    axes = "xyz"[: potential.ndim - 1]

    def along(field, axis):
        return np.roll(field, -1, 1 + axes.index(axis)) - np.roll(field, 1, 1 + axes.index(axis))

    fields = {"c_zz" if len(axes) == 2 else "p": potential} | {f"v_{a}": along(potential, a) for a in axes[::-1]}
    fields |= {f"T_{a}{b}": along(potential, a) * along(potential**2, b) for a in axes for b in axes}
    stacked = np.stack(list(fields.values()), axis=-1)
    names = list(fields)
    return Trajectory(stacked, names=names, constant_fields=stacked[0], constant_names=names, **described)


@pytest.mark.parametrize("grid", [(5,), (4, 6), (3, 4, 5)])
def test_vectors_and_tensors_move_as_derivatives_do(grid):
    potential, axes = seeded("potential", 3, *grid), range(len(grid))
    for order, flips in itertools.product(
        itertools.permutations(axes), itertools.product([False, True], repeat=len(grid))
    ):
        rolls = (2, 0, 1)[: len(grid)]
        moved = np.flip(potential.transpose(0, *np.add(order, 1)), [1 + axis for axis in axes if flips[axis]])
        expected = with_derivatives(np.roll(moved, rolls, [1 + axis for axis in axes]))
        actual = Symmetry(order, flips, rolls)(with_derivatives(potential))
        np.testing.assert_array_equal(actual[1:].fields, expected[1:].fields)
        np.testing.assert_array_equal(actual.constant_fields, expected.constant_fields)


def test_boundaries_follow_their_ends():
    trajectory = with_derivatives(seeded("potential", 2, 4, 6), boundaries=[("wall", "open"), "periodic"])
    assert Symmetry((1, 0), (False, True), (0, 0))(trajectory).boundaries == ((2, 2), (1, 0))


@pytest.mark.parametrize(
    ("dataset", "flips", "rolled"),
    [
        ("rayleigh_benard", {(False, False), (True, False)}, (0,)),
        ("viscoelastic_instability", {(False, False), (False, True)}, (0,)),
        ("turbulent_radiative_layer_2D", {(False, False)}, (0,)),
        ("euler_multi_quadrants_openBC", set(itertools.product([False, True], repeat=2)), ()),
        ("shear_flow", set(itertools.product([False, True], repeat=2)), (0, 1)),
        ("acoustic_scattering_maze", {(False, False)}, ()),
        ("turbulent_radiative_layer_3D", {(False, False, False)}, ()),
    ],
)
def test_by_default_only_true_symmetries_apply(dataset, flips, rolled):
    augmentation = augmentation_for("symmetries", open_well(DATA / "well" / dataset, "train")[0])
    assert ({each.flips for each in augmentation.orientations}, augmentation.rolled) == (flips, rolled)


def test_unknown_data_gets_none_and_impossible_choices_are_refused():
    trajectory = with_derivatives(seeded("potential", 2, 4, 4), boundaries=["periodic", "wall"])
    assert augmentation_for("symmetries", trajectory).is_trivial
    assert len(augmentation_for("upstream", trajectory).orientations) == 8
    with pytest.raises(InputError, match=r"cannot roll y .* periodic axes are x"):
        augmentation_for(Symmetries(rolls=("y",)), trajectory)
    with pytest.raises(InputError, match="cannot tell its vectors"):
        augmentation_for("rotations", Trajectory(trajectory.fields))
    namesake = Trajectory(trajectory.fields[..., :2], names=["pressure", "velocity_x"], dataset="rayleigh_benard")
    assert augmentation_for("symmetries", namesake).is_trivial
    with pytest.raises(InputError, match="cannot turn velocity_x"):
        augmentation_for("upstream", namesake)


def stirred(stream, **declared):
    """The flow of a stream function on (x, z), under a solver's names."""

    def along(field, axis):
        return np.roll(field, -1, axis) - np.roll(field, 1, axis)

    u, w = along(stream, 2), -along(stream, 1)
    return Trajectory(
        np.stack([u, along(w, 1) - along(u, 2), w], axis=-1),
        names=["u", "vorticity", "w"],
        boundaries="periodic",
        coordinates=dict(zip("xz", map(np.arange, stream.shape[1:]), strict=True)),
        dataset=Origin("mine", symmetries=Symmetries(**declared)),
    )


PARITIES = {"pseudoscalars": ["vorticity"], "vectors": [["u", "w"]]}


def test_declared_vectors_and_pseudoscalars_turn_as_a_flow_does():
    stream = seeded("stream", 2, 6, 6)
    flow = stirred(stream, flips="all", swaps="equal", **PARITIES)
    orientations = augmentation_for("symmetries", flow).orientations
    assert len(orientations) == 8
    for each in orientations:
        image = np.flip(stream.transpose(0, *np.add(each.order, 1)), 1 + np.flatnonzero(each.flips))
        mirrors = sum(each.flips) + each.order[0]
        np.testing.assert_allclose(each(flow).fields, stirred((-1) ** mirrors * image).fields, atol=1e-5)


def test_rolls_keep_to_a_period_on_any_grid_and_are_described():
    flow = stirred(seeded("stream", 2, 6, 12), rolls="all", periods={"z": 3}, flips=["x"], **PARITIES)
    group, rng = augmentation_for("symmetries", flow), np.random.default_rng(0)
    for grid, along_z in [((6, 12), {0, 3, 6, 9}), ((6, 6), {0, 3})]:
        rolls = np.array([group.draw(flow.resized(grid), rng).rolls for _ in range(100)])
        assert (set(rolls[:, 0]), set(rolls[:, 1])) == (set(range(6)), along_z)
    assert describe_symmetries(flow) == "rolls along x, z (by 3 cells); flips of x; mirrors negate vorticity"


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"flips": ["x"]}, r"`vectors: \[\[u, w\]\]`"),
        ({"flips": ["x"], "vectors": []}, r"`pseudoscalars: \[vorticity\]`"),
        ({"flips": ["y"]}, "cannot flip y"),
        ({"flips": ["x"], "pseudoscalars": ["omega"]}, "name omega"),
        ({"flips": ["x"], "vectors": [["u"]]}, "one component for each of x, z"),
        ({"rolls": "all", "periods": {"z": 4}}, "must divide"),
    ],
)
def test_a_declaration_that_is_unclear_or_impossible_is_refused(declared, message):
    with pytest.raises(InputError, match=message):
        augmentation_for("symmetries", stirred(seeded("stream", 2, 6, 6), **declared))


@pytest.mark.parametrize("runs", [1, 12])
def test_statistics_contradict_only_the_false_symmetries(runs):
    shear = 8 * np.cos(2 * np.pi * (np.arange(16) + 0.5) / 8)
    streams = seeded("stream", runs, 96 // runs, 16, 16) + shear

    def found(**declared):
        return list(contradictions([stirred(stream, **declared) for stream in streams]))

    assert found(rolls="all", periods={"z": 8}, flips=["x"], vectors=[], pseudoscalars=[]) == []
    assert {line.split(" by ")[0][-11:] for line in found(rolls="all")} == {"a roll of z"}
    (line,) = found(flips=["x"], **PARITIES)
    assert "a flip of x, which changes the statistics of u, vorticity." in line


def test_a_batch_has_one_shape_and_each_sample_its_own_draw_on_any_host():
    trajectory = with_derivatives(seeded("potential", 3, 4, 6), boundaries="periodic")
    windows = TrainingWindows(Extrapolator(trajectory.names), [trajectory], augment="rotations")
    whole = [batch.window.fields for batch in batches(windows, 16, 0, range(8))]
    assert {fields.shape[2:4] for fields in whole} == {(4, 6), (6, 4)}
    assert len(np.unique(whole[0], axis=0)) == 4
    for step, part in enumerate(batches(windows, 16, 0, range(5, 8), slice(8, 16)), 5):
        np.testing.assert_array_equal(part.window.fields, whole[step][8:])


def test_strides_are_multiples_of_the_simulators_and_stay_inside():
    clock = Trajectory(np.arange(30.0).reshape(30, 1, 1), names=["u"])
    windows = TrainingWindows(Extrapolator(time_stride=2), [clock], max_stride=3)
    frames = np.concatenate([batch.window.fields[..., 0, 0] for batch in batches(windows, 26, 0, range(10))])
    gaps = np.diff(frames)
    assert set(gaps.ravel()) == {2, 4, 6}
    np.testing.assert_array_equal(gaps[:, 0], gaps[:, 1])
    assert set(frames[:, 0]) == set(range(26))


@pytest.mark.parametrize(("balance", "share"), [(False, 0.1), (True, 0.5)])
def test_datasets_are_drawn_by_size_or_equally(balance, share):
    data = [Trajectory(np.zeros((2 + n, n, 1)), names=["u"], dataset=f"set {n}") for n in (1, 9)]
    drawn = [
        jax.tree.leaves(x)[0].shape[2]
        for x in batches(TrainingWindows(Extrapolator(), data, balance=balance), 1, 0, range(400))
    ]
    assert drawn.count(1) / len(drawn) == pytest.approx(share, abs=0.06)


def test_the_statistics_of_several_datasets_are_pooled_from_their_own():
    parts = [Trajectory(n + n * seeded("u", 40, 50, 1), names=["u"]) for n in (1, 3)]
    expected = compute_statistics(parts)
    for number, part in enumerate(parts):
        part.dataset = type("Known", (Origin,), {"statistics": compute_statistics([part])})(str(number))
        part._fields = np.broadcast_to(np.float32("nan"), part.shape)  # no frame is read
    for kind, values in training_statistics(parts).items():
        assert values["u"] == pytest.approx(expected[kind]["u"], rel=1e-6)
