"""Keeping each finished forecast's scores on the disk, so that an interrupted evaluation goes on."""

import dataclasses
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax.serialization import msgpack_restore, msgpack_serialize

from jaxretro._util.errors import InputError
from jaxretro._util.files import staged
from jaxretro.core.observation import checked_conditions
from jaxretro.core.simulator import Simulator
from jaxretro.core.trajectory import Trajectory
from jaxretro.core.weights import named_arrays
from jaxretro.evaluation.plan import EvaluationPlan
from jaxretro.evaluation.quantities import Surroundings
from jaxretro.evaluation.sizing import one_of_each_kind
from jaxretro.forecast.ensembles import prepare

_CHECKSUM_BYTES = hashlib.sha256().digest_size


class Kept:
    """One file for each case. Its name holds the evaluation's `identity`, so no other reads or replaces it."""

    def __init__(self, folder: Path, identity: str) -> None:
        self._folder, self._identity = folder, identity

    @staticmethod
    def claim(folder: Path) -> Path:
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder} is a file, and resume takes a folder")
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def write(self, index: int, arrays: dict[str, Any]) -> None:
        contents = msgpack_serialize(arrays)
        with staged(self._path(index)) as draft:
            draft.write_bytes(hashlib.sha256(contents).digest() + contents)

    def read(self, index: int) -> dict[str, Any] | None:
        """None if the case is not scored yet, or its file is damaged."""
        stored = self._path(index).read_bytes() if self._path(index).exists() else b""
        checksum, contents = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        return msgpack_restore(contents) if checksum == hashlib.sha256(contents).digest() else None

    def _path(self, index: int) -> Path:
        return self._folder / f"{self._identity}-{index}.scores"


def identify(
    models: Mapping[str, Simulator],
    data: Sequence[Trajectory],
    climate: Sequence[Trajectory],
    plan: EvaluationPlan,
    settings: Mapping[str, Any],
) -> str:
    """A digest of all that decides the scores. Devices and memory settings do not, and may differ on resuming."""
    frames = [(each.fingerprint(), each.names, each.boundaries) for each in (*data, *climate)]
    parts = [version("jaxretro"), jax.__version__, dataclasses.replace(plan, chunk=0), settings, list(models), frames]
    digest = hashlib.sha256(repr(parts).encode())
    for each in data:  # what weights and quantities take
        for array in jax.tree.leaves(Surroundings.of(plan.binding.regrid(each))):
            digest.update(repr(array.tolist()).encode() if array.dtype.kind == "O" else _as_bytes(array).data)
    for sim in models.values():
        for part in _describe(sim, data, plan):
            digest.update(part.encode() if isinstance(part, str) else part.data)
    return digest.hexdigest()[:32]


def _describe(sim: Simulator, data: Sequence[Trajectory], plan: EvaluationPlan) -> Iterator[str | np.ndarray]:
    yield repr((sim.binding, sim.calibration))
    yield from map(_as_bytes, named_arrays(sim).values())
    for case in plan.cases:
        history = data[case.trajectory][: case.start]
        conditions, structure = jax.tree.flatten(checked_conditions(sim, history, sim.history_length))
        yield str(structure)
        yield from map(_as_bytes, conditions)
    # The program holds what no array does: the model's settings and its code.
    for history in one_of_each_kind(plan, data):
        forecast = prepare(sim.with_limits(), history, 1, 1, devices=jax.local_devices()[:1])
        yield from (program.traced.lower().as_text() for program in forecast.trace_whole(sim.frames_per_call))


def _as_bytes(array: Any) -> np.ndarray:
    is_key = isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    return np.ascontiguousarray(jax.random.key_data(array) if is_key else array).view(np.uint8)
