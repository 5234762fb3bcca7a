"""What a simulator's methods must give, and how often they are traced."""

import chex
import jax
import pytest
from helpers import Extrapolator, random_walks

import jaxretro
from jaxretro.members import member_keys

pytestmark = pytest.mark.usefixtures("one_device")
DATA = random_walks()
KEY = jax.random.key(0)


def ensemble(**methods):
    return jaxretro.retrofit(type("Changed", (Extrapolator,), methods)(), key=KEY)


def traced_once():
    chex.clear_trace_counter()
    return ensemble(advance=chex.assert_max_traces(lambda *arguments: Extrapolator.advance(*arguments), n=1))


def test_rollouts_of_other_data_and_keys_trace_the_network_once():
    sim = traced_once()
    first, second = (jaxretro.rollout(sim, DATA[i][:2], 3, members=2, key=jax.random.key(i)) for i in range(2))
    assert (first != second).all()


def test_a_stream_traces_the_network_once():
    chunks = list(jaxretro.stream(traced_once(), DATA[0][:2], 6, members=2, chunk=2))
    assert [chunk.shape[1] for chunk in chunks] == [2, 2, 2]


def test_further_steps_and_validations_trace_nothing_more():
    def traces(steps):
        calls = []
        sim = ensemble(advance=lambda *arguments: calls.append(1) or Extrapolator.advance(*arguments))
        jaxretro.train(sim, DATA, {"steps": steps, "batch": 2, "validate_every": 1}, validation=DATA[:1])
        return len(calls)

    assert traces(4) == traces(1)


def test_frames_of_a_wrong_shape_are_refused_by_the_methods_name():
    def advance(sim, context, state, noise):
        state, frames = Extrapolator.advance(sim, context, state, noise)
        return state, frames[:, 0]

    with pytest.raises(jaxretro.InputError, match="advance must give"):
        jaxretro.rollout(ensemble(advance=advance), DATA[0][:2], 2, members=2)
    with pytest.raises(jaxretro.InputError, match="decode must give"):
        jaxretro.rollout(ensemble(decode=lambda _, context, frames: frames[..., 0]), DATA[0][:2], 2, members=2)


def test_a_prediction_with_members_and_samples_swapped_is_refused():
    def predict(*arguments):
        prediction = jaxretro.Simulator.predict(*arguments)
        return prediction._replace(forecast=prediction.forecast.swapaxes(0, 1))

    with pytest.raises(jaxretro.InputError, match="predict must give"):
        jaxretro.train(ensemble(predict=predict), DATA, {"steps": 1, "batch": 2, "members": 3})


def test_a_members_key_does_not_depend_on_the_ensembles_size():
    assert (member_keys(KEY, 5)[:3] == member_keys(KEY, 3)).all()
