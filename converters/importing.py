"""Any PyTorch module as a simulator."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from pydantic import PositiveInt

from jaxretro._util.errors import InputError, listing
from jaxretro._util.extras import import_extra
from jaxretro._util.settings import parse, settings
from jaxretro.backbones.imported import Imported, ImportedConfig, Site
from jaxretro.backbones.imported.config import Predicts
from jaxretro.backbones.imported.simulator import normalised, read_conditions, stacked
from jaxretro.core.binding import Binding
from jaxretro.core.scales import standardising_binding
from jaxretro.core.simulator import Simulator
from jaxretro.core.trajectory import Trajectory
from jaxretro.core.weights import named_arrays, with_arrays
from jaxretro.layers.building import blank

if TYPE_CHECKING:
    import torch

log = logging.getLogger(__name__)


@settings
class _Call:
    history: PositiveInt = 1
    predicts: Predicts = "state"
    scalars: tuple[str, ...] = ()


def from_torch(
    module: "torch.nn.Module",
    data: Sequence[Trajectory] | Trajectory,
    history: int = 1,
    predicts: Predicts = "state",
    binding: Binding | None = None,
    *,
    scalars: Sequence[str] = (),
    sites: Sequence[str] | Mapping[str, int | None] | None = None,
    trained: Simulator | None = None,
) -> Imported:
    """Captures a module as a simulator for the data's grid, and refuses it unless the two agree on the data's frames.

    Args:
        module: takes `(batch, history * channel + constant, *space)`, with the oldest frame first and constant fields
            last, and gives `(batch, channel, *space)`. It is left as it was.
        data: trajectories like those that it was trained on.
        history: the frames that it takes.
        predicts: the next `state`; the `change` to it, which is added to the last standardised frame; or that change
            standardised by its own mean and scale, `scaled_change`.
        binding: its fields, their order and scales, and the time stride. By default all of the data's, standardised.
        scalars: the names of those that it takes, unscaled, as a second argument of `(batch, scalar)`.
        sites: the paths of the modules after which noise enters, such as `blocks.*.norm`; or a mapping from those to
            their channel axes. By default the norms, or without any, the outermost repeated blocks.
        trained: an earlier import of this module, to capture again for this grid. It gives the weights, the noise
            branch and all of the settings above, of which only `binding` may be replaced.
    """
    torch = import_extra("torch")
    from jaxretro.converters.capture import capturing, comparison, modules

    call = parse(_Call, {"history": history, "predicts": predicts, "scalars": _several(scalars)}, "from_torch")
    wanted: Mapping[str, int | None] | tuple[Site, ...] | None = _patterns(sites)
    data = _trajectories(data)
    if binding is not None and not (isinstance(binding, Binding) and binding.channels):
        raise InputError("binding= takes a jaxretro.Binding with channels, such as standardising_binding(data) gives")
    if trained is not None:
        if not isinstance(trained, Imported):
            raise InputError(f"trained= takes a simulator from from_torch, and not a {type(trained).__name__}")
        given, before = call, trained.config
        call, wanted = _Call(history=before.history, predicts=before.predicts, scalars=before.scalars), before.sites
        if given not in (call, _Call()) or sites is not None:
            raise InputError("history, predicts, scalars and sites come from trained=; leave them out")
        binding = binding or dataclasses.replace(trained.binding, grid=None)

    with modules.undisturbed():
        original, module = module, modules.plain_copy(module)
        if trained is not None:
            comparison.load_weights(module, trained.state_dict())
        binding = binding or standardising_binding(data)
        inputs = tuple(map(torch.tensor, _examples(data, binding, call)))
        with modules.caches_unsaved(module), modules.KeptApart(original):
            comparison.require_convention(module, inputs, len(binding.channels), _described(binding, call))
        graph, weights, arrays, found = capturing.capture(module, inputs, wanted)
        config = ImportedConfig(
            module=type(module).__name__,
            grid=tuple(inputs[0].shape[2:]),
            inputs=inputs[0].shape[1],
            **vars(call),
            sites=found if trained is None else _same_sites(found, trained.config.sites),
            weights=weights,
            graph=graph,
        )
        sim = blank(Imported, config, binding, trained.noise_config if trained else None)
        named = {sim.weight_name(index): jax.device_put(array) for index, array in enumerate(arrays)}
        sim = with_arrays(sim, (named_arrays(trained) if trained else {}) | named)
        difference = comparison.require_agreement(sim, module, inputs)
    log.info("Imported within %.1g of PyTorch. It takes %s", difference, _described(binding, call))
    log.info("%s", "\n".join(sim.summary()))
    if trained is None:
        return sim
    sim.hub_commit = trained.hub_commit
    return sim.with_precision(trained.precision)


def _several(names: Sequence[str]) -> Sequence[str]:
    return [names] if isinstance(names, str) else names


def _patterns(sites: Sequence[str] | Mapping[str, int | None] | None) -> dict[str, int | None] | None:
    if sites is None:
        return None
    return parse(
        dict[str, int | None], sites if isinstance(sites, Mapping) else dict.fromkeys(_several(sites)), "sites"
    )


def _trajectories(data: Sequence[Trajectory] | Trajectory) -> Sequence[Trajectory]:
    data = [data] if isinstance(data, Trajectory) else data
    if not hasattr(data, "__len__") or not len(data) or not isinstance(next(iter(data)), Trajectory):
        raise InputError("data must be trajectories, such as jaxretro.open_data(path, split='train') gives")
    return data


def _examples(data: Sequence[Trajectory], binding: Binding, call: _Call) -> list[np.ndarray]:
    """The module's arguments for two samples: from the middle of the first trajectory, and the end of the last."""
    span = binding.span(call.history)
    if not (long := [each for each in data if len(each) >= span]):
        raise InputError(f"a history of {call.history} needs {span} frames, and no trajectory has that many")
    samples = []
    for trajectory, start in ((long[0], (len(long[0]) - span) // 2), (long[-1], len(long[-1]) - span)):
        frames = np.asarray(binding.select(trajectory[start : start + span : binding.time_stride]))
        binding.check_values(frames, trajectory.source)
        constants, scalars = normalised(binding, read_conditions(binding, call.scalars, binding.regrid(trajectory)))
        x = jnp.moveaxis(stacked(binding.normalise(jnp.asarray(frames))[None], constants)[0], -1, 0)
        samples.append([x] if scalars is None else [x, scalars])
    if samples[0][0].shape != samples[1][0].shape:
        raise InputError(f"{long[0].source} and {long[-1].source} differ in their grid, and an import has only one")
    return [np.stack(each) for each in zip(*samples, strict=True)]


def _described(binding: Binding, call: _Call) -> str:
    constants = f", then the constant {listing(binding.of_constants.names, 99)}" * bool(binding.constants)
    scalars = f", and the scalars {listing(call.scalars, 99)}" * bool(call.scalars)
    return f"{call.history} frame{'s' * (call.history > 1)} of {listing(binding.names, 99)}{constants}{scalars}"


def _same_sites(found: Sequence[Site], before: Sequence[Site]) -> tuple[Site, ...]:
    if [(site.path, site.call, site.channels) for site in found] != [(x.path, x.call, x.channels) for x in before]:
        raise InputError("on this grid the module has other noise sites than the trained simulator")
    return tuple(dataclasses.replace(new, in_decoder=old.in_decoder) for new, old in zip(found, before, strict=True))
