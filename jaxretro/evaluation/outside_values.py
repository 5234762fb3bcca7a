"""What the values of a forecast from elsewhere betray, where its labels line up with the truth."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np
from jaxtyping import Float

from jaxretro._util.errors import InputError

Members = Float[np.ndarray, "member *space channel"]
Truth = Float[np.ndarray, "*space channel"]

#: A forecast is shifted if each of so many leads has under this share of the error against the frame beside its own.
#: Persistence, or a model that is only too slow or too fast, does not do that at all of them.
_LEADS, _NEARER = 3, 0.5


def is_close(theirs: Members, ours: Truth) -> bool:
    errors, sizes = (np.nanmax(abs(x).reshape(-1, x.shape[-1]), axis=0, initial=0) for x in (theirs - ours, ours))
    return not (errors > 1e-3 * sizes).any()


def find_shift(forecast: Callable[[int], Members], truth: Callable[[int], Truth], leads: list[int]) -> int:
    """1 or -1 if it matches the truth that many frames later far better, and else 0. Both functions take a lead."""
    if len(leads := leads[:_LEADS]) < _LEADS:
        return 0
    means = {lead: forecast(lead).mean(axis=0, dtype=float) for lead in leads}

    def is_nearer(lead: int, shift: int) -> bool:
        own, beside = (
            np.nansum(np.square(means[lead] - truth(lead + by)).reshape(-1, means[lead].shape[-1]), axis=0)
            for by in (0, shift)
        )
        differ = own != beside  # a field that stands still tells nothing
        return bool(differ.any() and (beside < _NEARER**2 * own)[differ].all())

    for shift in (-1, 1):
        with suppress(IndexError), np.errstate(all="ignore"):  # the truth may end there
            if all(is_nearer(lead, shift) for lead in leads):
                return shift
    return 0


def require_predicted(
    forecast: Callable[[int], Members], truth: Callable[[int], Truth], leads: list[int], is_start_known: bool
) -> None:
    """Refuses one that begins with frames that it was given. Lead 0 is the last of those, where it holds that."""

    def repeats(lead: int, true_lead: int) -> bool:
        true = truth(true_lead)
        return bool(((forecast(lead) == true) | np.isnan(true)).all())

    first, last = min(lead for lead in leads if lead > 0), max(leads)
    if repeats(first, 0) and not repeats(last, 0) and not repeats(first, first):
        raise InputError("its first lead is the last given frame, unchanged; leave that out, or label it with its time")
    if is_start_known:
        return
    if 0 in leads and not is_close(forecast(0), truth(0)):
        raise InputError(
            "it begins at the time of the truth's first frame, but not with that frame. Give each frame the time "
            "that it predicts; or if the first is its initial state, pass a start of 1"
        )
    if repeats(first, first) and not repeats(first, 0) and not repeats(last, last):
        raise InputError("it begins with exact frames of the truth; say how many it was given, with start")
