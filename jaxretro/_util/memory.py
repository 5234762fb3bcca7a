"""Finding the fastest settings that fit a device's memory, from the compiler's figures and in few compilations."""

import logging
import math
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import psutil
from jaxtyping import PyTree

from jaxretro._util.compilation import compile_traced
from jaxretro._util.costs import count_flops, least_working_bytes
from jaxretro._util.devices import ABSENT
from jaxretro._util.errors import InputError, MemoryLimitError

log = logging.getLogger(__name__)

Settings = Mapping[str, Any]

_JAX_SHARE = 0.75  # of a card, unless XLA_PYTHON_CLIENT_MEM_FRACTION says otherwise
# The rest is for what the compiler does not count: the next batches, libraries' scratch and gaps between arrays.
_PLANNED_SHARE = 0.95


class Choice(NamedTuple):
    """Settings to try. Among choices of one `kind`, memory is about linear in `size`.

    The last choice, or one that `may_be_leanest`, needs least of all.
    """

    settings: Settings
    kind: Hashable = None
    size: float = 1
    may_be_leanest: bool = False


class Program(NamedTuple):
    """`held_bytes` lie on each device while it runs: its arguments, and whatever else stays there."""

    traced: jax.stages.Traced
    held_bytes: int


class Need(NamedTuple):
    """Of each device."""

    held_bytes: int
    working_bytes: float

    @property
    def total(self) -> float:
        return self.held_bytes + self.working_bytes


class Fit(NamedTuple):
    """The chosen settings, with the need and the FLOPs of the largest of their programs."""

    settings: Settings
    need: Need
    limit: float
    flops: float

    def __str__(self) -> str:
        total, held, working, limit = map(gigabytes, (self.need.total, *self.need, self.limit))
        return (
            f"Plan: {spelled(self.settings)}\n"
            f"Memory per device, by the compiler's estimate: {total} GB ({held} for weights, state and data; "
            f"{working} to work in), of {limit} GB"
        )


def memory_limit(devices: Sequence[jax.Device], memory_gb: float | None, own_bytes: int = 0) -> float:
    """The bytes that a run may take on each device. `own_bytes` of it are there already."""
    if memory_gb is not None and not 0 < memory_gb < math.inf:
        raise InputError(f"memory_gb must be a number above 0; got {memory_gb}")
    if ABSENT.value:
        free = ABSENT.value.card_bytes * float(os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION", _JAX_SHARE))
    elif devices[0].platform == "cpu":
        return memory_gb * 1e9 if memory_gb else psutil.virtual_memory().available / len(devices) + own_bytes
    else:
        # Only JAX's default allocator says how much it has.
        pools = [device.memory_stats() or {} for device in devices]
        free = own_bytes + min(pool.get("bytes_limit", math.inf) - pool.get("bytes_in_use", 0) for pool in pools)
    return min(memory_gb * 1e9, free) if memory_gb else _PLANNED_SHARE * free


def bytes_per_device(arrays: PyTree) -> int:
    def size(array: Any) -> int:
        sharding = getattr(array, "sharding", None)
        return math.prod(sharding.shard_shape(array.shape) if sharding else array.shape) * array.dtype.itemsize

    return sum(size(array) for array in jax.tree.leaves(arrays) if hasattr(array, "shape"))


def resident_bytes(arrays: PyTree, device: jax.Device) -> int:
    """Of those that are on the device already."""
    return bytes_per_device([x for x in jax.tree.leaves(arrays) if isinstance(x, jax.Array) and device in x.devices()])


def fit(choices: Sequence[Choice], trace: Callable[[Settings], Sequence[Program]], limit: float, remedies: str) -> Fit:
    """The first of `choices`, which go from the fastest to the leanest, all of whose programs fit.

    JAX keeps what is compiled here, so a run whose first choice fits compiles nothing that it would not have anyway.
    """
    measured: dict[int, Fit] = {}

    def leanest() -> Fit:
        """Or any of those that fits."""
        best: Fit | None = None
        for index in [len(choices) - 1, *(index for index, each in enumerate(choices) if each.may_be_leanest)]:
            if index not in measured:
                programs = trace(choices[index].settings)
                if best and _least(programs).total >= best.need.total:
                    continue
                measured[index] = _measured(choices[index].settings, programs, limit)
            best = min(best or measured[index], measured[index], key=lambda fit: fit.need.total)
            if best.need.total <= limit:
                break
        assert best is not None
        return best

    # What has not fitted, by kind: as far as tracing showed, and as the compiler found.
    traced: dict[Hashable, list[tuple[float, Need]]] = defaultdict(list)
    compiled: dict[Hashable, list[tuple[float, Need]]] = defaultdict(list)
    for index, choice in enumerate(choices[:-1]):
        if max(_extrapolated(misses[choice.kind], choice.size) for misses in (traced, compiled)) > limit:
            continue
        if (found := measured.get(index)) is None:
            programs = trace(choice.settings)
            if (least := _least(programs)).total > limit:
                traced[choice.kind].append((choice.size, least))
                continue
            found = _measured(choice.settings, programs, limit, give_up_at=limit)
        if found.need.total <= limit:
            return found
        compiled[choice.kind].append((choice.size, found.need))
        if sum(map(len, compiled.values())) == 2 and leanest().need.total > limit:  # nothing will fit
            break
    if (found := leanest()).need.total > limit:
        raise MemoryLimitError(
            f"this needs {gigabytes(found.need.total, up=True)} GB on each device, even with "
            f"{spelled(found.settings)}, and the limit is {gigabytes(limit)} GB; {remedies}"
        )
    return found


def spelled(settings: Settings) -> str:
    """As on the command line."""
    return " ".join(f"{key}={str(value).lower()}" for key, value in settings.items() if value is not None)


def gigabytes(size: float, up: bool = False) -> str:
    """To three digits. A need is rounded `up`, so that giving that much is enough."""
    if up and size < math.inf:
        unit = 10 ** (math.floor(math.log10(size)) - 2)
        size = math.ceil(size / unit) * unit
    return f"{float(f'{size / 1e9:.3g}'):g}"


def _total(need: Need) -> float:
    return need.total


def _extrapolated(misses: list[tuple[float, Need]], size: float) -> float:
    """From one miss, as if all working memory shrank with the size; from more, along the line through the last two."""
    if not misses:
        return 0
    last_size, last = misses[-1]
    other_size, other = (misses[-2][0], misses[-2][1].total) if len(misses) > 1 else (0, last.held_bytes)
    line = last.total + (size - last_size) * (other - last.total) / (other_size - last_size)
    return line if math.isfinite(line) else 0


def _least(programs: Sequence[Program]) -> Need:
    return max((Need(each.held_bytes, least_working_bytes(each.traced.jaxpr.jaxpr)) for each in programs), key=_total)


def _measured(settings: Settings, programs: Sequence[Program], limit: float, give_up_at: float = math.inf) -> Fit:
    need = Need(0, 0)
    for program in sorted(programs, key=lambda program: -_least([program]).total):
        need = max(need, Need(program.held_bytes, _working_bytes(program)), key=_total)
        if need.total > give_up_at:
            break
    log.debug("With %s, it needs %s GB", spelled(settings), gigabytes(need.total))
    return Fit(settings, need, limit, max(count_flops(program.traced.jaxpr.jaxpr) for program in programs))


def _working_bytes(program: Program) -> float:
    try:
        memory: Any = compile_traced(program.traced).memory_analysis()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return math.inf  # a GPU's compiler tries kernels out on arrays of their real size
    return memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
