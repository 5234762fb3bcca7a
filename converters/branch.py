"""A noise branch as the files that `ensemble.py` reads: its weights, and where its hooks go."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from flax import nnx

from jaxretro._util.settings import parse, unparse
from jaxretro.converters.record import read_record
from jaxretro.converters.source import read_json
from jaxretro.converters.table import Row, filled, mlp, noise_embedding
from jaxretro.converters.torch_file import read_state_dict
from jaxretro.core.binding import Binding
from jaxretro.core.calibration import Calibration
from jaxretro.core.simulator import Simulator
from jaxretro.core.weights import named_arrays, with_arrays
from jaxretro.layers.modulation import Modulation, blank_branch

# As in `ensemble.py`, which imports torch.
CODE, DESCRIPTION, NOISE = "ensemble.py", "ensemble.json", "noise.safetensors"


@dataclass(frozen=True)
class Hook:
    """Where PyTorch applies one AdaLN head.

    Attributes:
        path: the module's name in `named_modules`, and `call` which of its calls.
        head: from `head_name`.
        form: `output` scales and shifts its result, and `gate` scales it by the head's third part. The other two are
            Poseidon's forms, on its first argument.
        axis: the one with the channels.
        batch_axis: the one with the samples, and `around` the sizes before and after them in it; one may be -1.
    """

    path: str
    head: str
    form: Literal["output", "gate", "input", "input_normalised"]
    axis: int
    call: int = 0
    batch_axis: int = 0
    around: tuple[int, int] = (1, -1)


@dataclass
class EnsemblePlan:
    """How a PyTorch module, with the plan's first weight file, becomes the simulator.

    Attributes:
        hooks: none for a deterministic model.
        fields: from `rollout_fields`, unless upstream's trainer scales the fields.
        batch_axis: that of the module's first argument.
        probe: gives, from the simulator with its weights, a result that the module must repeat.
    """

    hooks: Sequence[Hook]
    fields: dict[str, Any] | None = None
    batch_axis: int = 0
    probe: Callable[[Any], dict[str, Any] | None] = field(default=lambda sim: None)

    def describe(self, sim: Simulator) -> dict[str, Any]:
        return {
            "fields": self.fields,
            "batch_axis": self.batch_axis,
            "sites": [vars(hook) for hook in self.hooks],
            "calibration": sim.calibration and unparse(sim.calibration),
            "probe": self.probe(sim),
        }


def head_name(modulation: str, block: int | str) -> str:
    """For a block of the `Modulation` at this path in the simulator."""
    return f"{modulation.removeprefix('network.').replace('.', '_')}_{block}"


def branch_rows(sim: Simulator) -> Iterator[Row]:
    yield from noise_embedding("embedding")
    for parts, module in nnx.iter_modules(sim):
        if isinstance(module, Modulation) and module.chosen:
            path = ".".join(map(str, parts))
            yield from mlp(f"heads.{head_name(path, '{}')}", f"{path}.heads", module.chosen)


def rollout_fields(
    binding: Binding,
    grid: Sequence[int],
    predicts: str,
    history: int = 1,
    scalars: Sequence[str] = (),
    keywords: Mapping[str, float] | None = None,
) -> dict[str, Any]:
    """What a rollout in physical units needs. `keywords` are further arguments, each with one value per sample."""
    return {
        "channels": list(map(unparse, binding.channels)),
        "constants": list(map(unparse, binding.constants)),
        "scalars": list(scalars),
        "grid": list(grid),
        "history": history,
        "predicts": predicts,
        "time_stride": binding.time_stride,
        "step": binding.step,
        "keywords": dict(keywords or {}),
    }


def with_exported_branch(sim: Simulator, folder: Path) -> Simulator:
    """With the noise branch and calibration that an export keeps beside upstream's files, if it has them."""
    record = read_record(folder)
    if record.noise is not None:
        backbone, sim = named_arrays(sim), blank_branch(sim, record.noise)
        file = {folder / NOISE: (list(branch_rows(sim)), read_state_dict(folder / NOISE))}
        sim = filled(with_arrays(sim, backbone), file)
        calibration = read_json(folder / DESCRIPTION)["calibration"]
        sim = sim.with_calibration(calibration and parse(Calibration, calibration, folder / DESCRIPTION))
    return sim
