import dataclasses

import jax
import numpy as np
import pytest
import xarray as xr
from helpers import Extrapolator, random_walks

from jaxretro import InputError, Trajectory, evaluate, retrofit
from jaxretro.evaluation import scoring
from jaxretro.evaluation.plan import make_plan
from jaxretro.evaluation.resuming import identify


@pytest.fixture
def launched(monkeypatch, one_device):
    """The trajectories that are forecast. The run is interrupted when there are three."""
    indices, launch = [], scoring._launch

    def watched(*arguments):
        indices.append(arguments[3])
        if len(indices) == 3:
            raise KeyboardInterrupt
        return launch(*arguments)

    monkeypatch.setattr(scoring, "_launch", watched)
    return indices


def test_an_interrupted_evaluation_goes_on_and_equals_an_unbroken_one(launched, tmp_path):
    def run(**options):
        launched[:] = [None] * len(launched)
        models = {"base": Extrapolator(), "ours": retrofit(Extrapolator(), key=jax.random.key(0))}
        evaluation = evaluate(models, random_walks(), **{"members": 2, "resume": tmp_path / "kept[1]"} | options)
        return evaluation, [index for index in launched if index is not None]

    with pytest.raises(KeyboardInterrupt):
        run()
    (resumed, scored), (unbroken, _) = run(memory_gb=1), run(resume=None)
    assert scored == [2, 3]
    xr.testing.assert_identical(resumed.scores, unbroken.scores)
    np.testing.assert_equal(resumed.film.chunks, unbroken.film.chunks)

    [damaged] = tmp_path.glob("*/*-2.scores")
    damaged.write_bytes(damaged.read_bytes()[:-8] + bytes(8))
    mended, scored = run()
    assert scored == [2]
    xr.testing.assert_identical(mended.scores, unbroken.scores)
    for other in ({"seed": 1}, {"perturbation": 0.2}):
        assert run(**other)[1] == [0, 1, 2, 3]
    assert run()[1] == []
    with pytest.raises(InputError, match="resume takes a folder"):
        run(resume=damaged)


class Forced(Extrapolator):
    def __init__(self, damping=1.0, seed=0):
        super().__init__(seed=seed)
        self.damping = damping

    def conditions(self, trajectory):
        return trajectory.scalars["force"]

    def decode(self, context, frames):
        return self.damping * frames


def test_scores_are_never_taken_from_other_models_data_or_settings():
    def walks(force=1.0, last=0.0):
        fields = np.stack([walk.fields for walk in random_walks()])
        fields[2, 7, 3] += last
        return [Trajectory(each, names=["u"], scalars={"force": force}) for each in fields]

    def identity(sim=None, data=None, climate=None, name="m", start=None, steps=None, chunk=1):
        models, data, climate = {name: sim or Forced()}, data or walks(), climate or walks()
        plan = dataclasses.replace(make_plan(models, data, climate, 2, start, steps), chunk=chunk)
        return identify(models, data, climate, plan, {})

    class Rewritten(Forced):
        def decode(self, context, frames):
            return self.damping * frames**3

    assert identity() == identity(Forced().with_limits(frame_chunk=1), chunk=2)
    identities = [
        identity(),
        *map(identity, [Forced(seed=1), Forced(0.5), Forced().with_precision("mixed"), Rewritten()]),
        *(identity(data=data) for data in [walks(force=2), walks(last=1), walks()[::-1], walks()[:3]]),
        identity(climate=walks(last=1)),
        identity(name="other"),
        identity(start=3),
        identity(steps=2),
    ]
    assert len(set(identities)) == len(identities)
