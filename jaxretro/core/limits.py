"""Trading time for memory. None of these settings changes a result."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, TypeVar

from pydantic import PositiveInt

from jaxretro._util.settings import settings

T = TypeVar("T")
Remat = Literal["products", "blocks"]


@settings
class Limits:
    """
    Attributes:
        remat: what a backward pass keeps: the results of `products`, or only the inputs of `blocks`.
        member_chunk: how many members a device runs at once; all by default.
        frame_chunk: how many frames an encoder or decoder takes at once; by default it follows from the grid.
        fsdp: whether kernels lie in shards, which each block gathers for itself. Only a training step sets it.
    """

    remat: Remat = "products"
    member_chunk: PositiveInt | None = None
    frame_chunk: PositiveInt | None = None
    fsdp: bool = False


#: Read while a program is traced. A simulator's own limits are static, and so are part of that program's identity.
LIMITS = ContextVar("limits", default=Limits())  # noqa: B039


@contextmanager
def tracing_with(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
