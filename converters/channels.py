"""The options that tell a converter which fields a network takes."""

import os
from collections.abc import Sequence

from jaxretro._util.errors import InputError, listing
from jaxretro.core.binding import Binding
from jaxretro.core.scales import standardising_binding
from jaxretro.core.trajectory import Trajectory
from jaxretro.data.dataset import open_data

Data = str | os.PathLike[str] | Sequence[Trajectory]


def training_data(data: Data) -> Sequence[Trajectory]:
    return open_data(data, "train") if isinstance(data, str | os.PathLike) else data


def standardised(names: Sequence[str], train: Sequence[Trajectory]) -> Binding:
    """For `--channels`."""
    constants = [name for name in names if name in (train[0].constant_names or ())]
    varying = [name for name in names if name not in constants]
    if list(names) != varying + constants:
        raise InputError(f"--channels must list the constant fields last: {listing(constants, 99)}")
    return standardising_binding(train, names=varying, constant_names=constants)
