"""The small choices in which published scores differ."""

from typing import NamedTuple

from jaxretro._util.errors import InputError, listing


class Conventions(NamedTuple):
    """
    Attributes:
        variance_ddof: 0 for the truth's population variance, 1 for the unbiased one.
        variance_epsilon: added to that variance in the VRMSE.
        ratio_epsilon: added to both the corrected spread and the skill in their ratio.
        variance_share: added to that variance too, as a share of the field's variance over all frames.
        cell_weights: `size`, or `equal` for plain means over the grid.
    """

    variance_ddof: int
    variance_epsilon: float
    ratio_epsilon: float
    variance_share: float = 0.0
    cell_weights: str = "equal"


DEFAULT = "unit_free"
CONVENTIONS = {
    DEFAULT: Conventions(0, 0.0, 0.0, 1e-6, "size"),  # the paper's, for a field of variance 1 on an even grid
    "paper": Conventions(0, 1e-6, 0.0),
    "lola": Conventions(1, 1e-6, 1e-3),
    "the_well": Conventions(1, 1e-7, 0.0),  # it has no spread-skill ratio, so that is the paper's
}


def find_conventions(name: str) -> Conventions:
    if name not in CONVENTIONS:
        raise InputError(f"there are no conventions named {name!r}; the choices are {listing(CONVENTIONS)}")
    return CONVENTIONS[name]
