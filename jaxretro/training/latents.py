"""A folder of encoded trajectories, so that a frozen encoder runs once for each frame and not in every step."""

import hashlib
import logging
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxretro._util.files import require_space, staged
from jaxretro._util.progress import progress_bar
from jaxretro.core.simulator import Simulator
from jaxretro.core.spans import frames_per_read
from jaxretro.core.trajectory import Trajectory
from jaxretro.core.weights import checksum, named_arrays, with_arrays

log = logging.getLogger(__name__)

_THREADS_PER_DEVICE = 2  # one reads while the other's frames are encoded


class LatentCache:
    """One file of raw float32 per trajectory, named by all that its values depend on.

    Latents of another encoder or other data are thus never mistaken for ours, runs may share a folder, and filling it
    goes on where it stopped.
    """

    def __init__(self, folder: Path, sim: Simulator) -> None:
        assert sim.encoder is not None
        prefixes, config = sim.encoder
        self._sim = sim
        self._encoder = {name: array for name, array in named_arrays(sim).items() if name.startswith(prefixes)}
        self.folder = folder / _digest(checksum(self._encoder.values()), config, sim.binding.channels, sim.precision)
        self._files: dict[Trajectory, tuple[Path, tuple[int, ...]]] = {}

    def read(self, trajectory: Trajectory) -> Float[np.ndarray, "time *space latent"]:
        """One of those given to `fill`. Frames are read when they are used."""
        path, shape = self._files[trajectory]
        return np.memmap(path, np.float32, "r", shape=shape)

    def fill(self, trajectories: Sequence[Trajectory]) -> None:
        """Encodes those that the folder lacks, on all devices. Several processes share the work."""
        shapes = {grid: self._latent_shape(grid) for grid in {trajectory.grid for trajectory in trajectories}}
        for each in trajectories:
            path = self.folder / f"{_digest(each.fingerprint(), each.names)}.float32"
            self._files[each] = path, (len(each), *shapes[each.grid])
        # A process starts on its own share, and then finds the others' done.
        first = len(trajectories) * jax.process_index() // jax.process_count()
        if missing := [each for each in (*trajectories[first:], *trajectories[:first]) if not self._has(each)]:
            self._encode_all(missing)

    def _latent_shape(self, grid: tuple[int, ...]) -> tuple[int, ...]:
        frame = jax.ShapeDtypeStruct((1, *grid, len(self._sim.names)), np.float32)
        return jax.eval_shape(_encode, self._sim, frame).shape[1:]

    def _bytes(self, trajectory: Trajectory) -> int:
        return 4 * math.prod(self._files[trajectory][1])

    def _has(self, trajectory: Trajectory) -> bool:
        path = self._files[trajectory][0]
        return path.is_file() and path.stat().st_size == self._bytes(trajectory)

    def _encode_all(self, trajectories: Sequence[Trajectory]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        size = sum(map(self._bytes, trajectories))
        require_space(self.folder, size, f"latents in {self.folder}", "; set cache= to another folder, or to false")
        log.info("Encoding %d trajectories into %s (%s MB)", len(trajectories), self.folder, f"{size / 1e6:,.1f}")
        sims = [self._on(device) for device in jax.local_devices()[: len(trajectories)]]
        with progress_bar() as progress, ThreadPoolExecutor(_THREADS_PER_DEVICE * len(sims)) as pool:
            done = pool.map(
                lambda index: self._write(trajectories[index], sims[index % len(sims)]), range(len(trajectories))
            )
            try:
                for _ in progress.track(done, len(trajectories), description="encoding"):
                    pass
            finally:
                pool.shutdown(cancel_futures=True)

    def _on(self, device: jax.Device) -> Simulator:
        """Only the encoder's weights: the others would be copied for nothing."""
        unused = dict.fromkeys(named_arrays(self._sim), np.float32(0))
        return with_arrays(self._sim, unused | jax.device_put(self._encoder, device))

    def _write(self, trajectory: Trajectory, sim: Simulator) -> None:
        if self._has(trajectory):
            return
        # Equal chunks, of which the last overlaps the one before, so that one compiled program serves them all.
        size = -(-len(trajectory) // -(-len(trajectory) // frames_per_read(trajectory)))
        with staged(self._files[trajectory][0]) as draft, draft.open("wb") as file:
            for done in range(0, len(trajectory), size):
                start = min(done, len(trajectory) - size)
                fields = np.asarray(sim.binding.select(trajectory[start : start + size]))
                sim.binding.check_values(fields, trajectory.source)
                file.write(np.asarray(_encode(sim, fields))[done - start :].data)


@jax.jit
def _encode(sim: Simulator, fields: Float[Array, "frame ... channel"]) -> Float[Array, "frame ... latent"]:
    return sim.to_latent(fields)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]
