import jax
import numpy as np
import pytest
from helpers import Extrapolator

import jaxretro
from jaxretro import InputError, Trajectory, rollout
from jaxretro.core.scales import compute_statistics
from jaxretro.data.audit import audit
from jaxretro.evaluation.plan import make_plan as plan_evaluation
from jaxretro.training.plan import make_plan
from jaxretro.training.windows import Place, TrainingWindows

pytestmark = pytest.mark.usefixtures("one_device")

CONFIG = {"steps": 1, "batch": 2}
GAPPED = [0, 0.5, 1, 1.5, 2.5, 3, 3.5, 4, 4.5, 5.2, 5.7]


def clock(times):
    """A trajectory whose field shows the time."""
    times = np.asarray(times, float)
    return Trajectory(np.tile((times - times[0])[:, None, None], (1, 4, 1)), names=["u"], time=times)


def evenly(interval, frames=12, jitter=0.0):
    return clock(interval * (np.arange(frames) + np.random.default_rng(0).uniform(-jitter, jitter, frames)))


def steps_in(windows, place=None):
    batches = [windows.stack([index], place and place._replace(step=index)) for index in range(len(windows))]
    return np.concatenate([np.diff(batch.window.fields[..., 0, 0]) for batch in batches])


@pytest.fixture(scope="module")
def sim():
    return Extrapolator().with_interval(0.5)


def test_a_checkpoint_remembers_the_interval_that_it_was_trained_on(tmp_path):
    config = CONFIG | {"rollout_every": 1}
    jaxretro.save(jaxretro.train(Extrapolator(), [clock(GAPPED)], config, validation=[clock(GAPPED)]), tmp_path / "a")
    loaded = jaxretro.load(tmp_path / "a", like=Extrapolator())
    assert loaded.binding.interval == 0.5
    with pytest.raises(InputError, match=r"frames 1 apart, but this simulator takes steps of 0.5"):
        rollout(loaded, evenly(1), 2)


@pytest.mark.parametrize("interval", [1, 0.55, 0.45, 0.2, 0.3])
def test_other_intervals_are_refused_everywhere(sim, interval):
    data = evenly(interval)
    for use in (
        lambda: rollout(sim, data[:2], 1),
        lambda: jax.jit(lambda data: rollout(sim, data[-1:], 1))(data),
        lambda: sim.targets(data, 2, 1),
        lambda: jaxretro.train(sim, [data], CONFIG),
        lambda: jaxretro.train(Extrapolator(), [evenly(0.5)], CONFIG, validation=[data]),
        lambda: jaxretro.evaluate({"ours": sim}, [evenly(0.5), data]),
    ):
        with pytest.raises(InputError, match="no whole multiple"):
            use()


def test_finer_data_is_strided(sim):
    fine, expected = evenly(0.25, 13), rollout(sim, evenly(0.5, 3), 2)
    np.testing.assert_array_equal(rollout(sim, fine[:5], 2), expected)
    np.testing.assert_array_equal(rollout(sim, fine[:5:2], 2), expected)
    np.testing.assert_allclose(jax.jit(lambda data: rollout(sim, data[:5], 2))(fine), expected, rtol=1e-6)
    np.testing.assert_array_equal(sim.targets(fine, 5, 2)[:, 0, 0], [1.5, 2])
    for start in (sim, Extrapolator()):
        np.testing.assert_array_equal(steps_in(make_plan(start, [fine, evenly(0.5)], CONFIG, None).windows), 0.5)
    assert Extrapolator(time_stride=2).with_interval(0.25).bind(evenly(0.5)).time_stride == 1
    plan = plan_evaluation({"ours": sim.bind(fine)}, [fine], [fine], 2, None, None)
    assert (plan.start, plan.stride, plan.lengths) == (3, 2, (5,))
    with pytest.raises(InputError, match="take each on its own"):
        jaxretro.evaluate({"ours": sim}, [evenly(0.5), fine])


def test_jitter_and_rounding_are_no_gaps(sim):
    late = Trajectory(np.zeros((40, 4, 1)), names=["u"], time=np.float32(2e6 + 0.51 * np.arange(40)))
    jittered = [evenly(0.51, jitter=0.05), evenly(0.49, jitter=0.04)]
    for data in (*jittered, late, clock(1.7e9 + 0.5 * np.arange(9))):
        assert (data.stretches, sim.bind(data), sim.bind(data[3:5])) == ([range(len(data))], sim, sim)
    assert jax.tree.map(lambda *leaves: np.stack(leaves), *jittered).shape == (2, 12, 4, 1)
    assert not list(audit({"train": jittered}))


def test_models_for_any_interval_and_data_without_times_stay_free(sim):
    data, odd = [evenly(0.5), evenly(0.3)], evenly(0.7)
    with pytest.raises(InputError, match="interval=any"):
        make_plan(Extrapolator(), data, CONFIG, None)
    strided = make_plan(Extrapolator(), data, CONFIG | {"max_stride": 2}, None).sim
    for free in (Extrapolator(), strided, make_plan(strided, data[:1], CONFIG, None).sim, sim.with_interval("any")):
        assert free.bind(odd) is free
    for time in (None, np.zeros(12)):
        assert sim.bind(Trajectory(odd.fields, time=time)) is sim
    assert make_plan(sim.with_interval(None), [odd], CONFIG, None).sim.binding.interval == 0.7


def test_a_converted_walrus_is_free_until_it_is_told_or_trained(walrus):
    sim, data = walrus["periodic_2d"].sim, walrus["periodic_2d"].data
    assert (sim.bind(data[0]).binding.step, sim.with_interval(0.5).bind(data[0]).time_stride) == (None, 2)
    assert make_plan(sim, data, CONFIG, None).sim.binding.interval == 0.25


def test_gaps_are_not_trained_across():
    data = [clock(GAPPED), clock([0, 0.5, 1.5, 2])]
    windows = TrainingWindows(Extrapolator(), data, max_stride=2)
    np.testing.assert_array_equal(steps_in(windows), np.full((5, 2), 0.5))
    assert set(map(tuple, steps_in(windows, Place(0, 0, 0)))) <= {(0.5, 0.5), (1, 1)}
    assert len(windows.unrolled(2)) == 3
    assert compute_statistics(data)["mean_delta"]["u"] == pytest.approx(0.5)
    with pytest.raises(InputError, match=r"no trajectory has 3 evenly spaced frames.*frame 2 comes 1 after frame 1"):
        TrainingWindows(Extrapolator(), data[1:])


def test_gaps_are_neither_a_history_nor_scored_across(sim):
    data = clock(GAPPED)
    with pytest.raises(InputError, match=r"gap in the history: frame 4 comes 1 after frame 3, not 0.5"):
        rollout(Extrapolator(), data[:5], 1)
    with pytest.raises(InputError, match="gap within 3 steps"):
        sim.targets(data, 2, 3)
    np.testing.assert_array_equal(data.times_from(2, np.arange(2, 6)), [1, 1.5, 2, 2.5])
    assert plan_evaluation({"ours": sim}, [data, evenly(0.5)], [data], 2, None, None).lengths == (2, 10)
    assert plan_evaluation({"ours": sim}, [data[3:]], [data], 2, None, None).start == 3
    with pytest.raises(InputError, match="choose another start"):
        plan_evaluation({"ours": sim}, [data], [data], 2, 4, None)


def test_the_audit_reports_odd_times():
    still = Trajectory(evenly(7).fields, names=["u"], time=np.zeros(12))
    gaps, other, unknown = audit({"train": [clock(GAPPED), evenly(0.5), evenly(2), still]})
    assert "frame 4 comes 1 after frame 3, not 0.5, frame 9 comes 0.7" in gaps
    assert "is 2, and elsewhere 0.5" in other
    assert "do not rise" in unknown


def test_perturbations_may_come_with_their_number(sim):
    offsets = np.arange(12.0).reshape(3, 4, 1)
    (chunk,) = jaxretro.stream(sim, evenly(0.5), 1, members=3, perturbations=offsets)
    assert len(np.unique(chunk[:, 0, 0, 0])) == 3
    with pytest.raises(InputError, match="3 perturbations for 2 members"):
        jaxretro.stream(sim, evenly(0.5), 1, members=2, perturbations=offsets)


@pytest.mark.parametrize("step", [10, 200])
def test_a_written_dataset_keeps_times_that_float32_cannot(step, tmp_path):
    time = 1.7e9 + step * np.arange(5)
    jaxretro.write_well(tmp_path / "data", np.ones((1, 5, 4, 1)), names=["u"], boundaries=["periodic"], time=time)
    np.testing.assert_array_equal(jaxretro.open_well(tmp_path / "data", "train")[0].time, time)
