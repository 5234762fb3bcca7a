"""An ensemble's members: their own randomness, wherever and in whatever chunks they run."""

from collections.abc import Callable
from contextvars import ContextVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Key, PyTree

from jaxretro._util.tracing import tracing_with

#: The mesh axis over which members are sharded.
MEMBERS = "members"

# `member_keys` is called from users' methods, whose arguments do not say which members they have.
_FIRST_MEMBER: ContextVar[Array | int] = ContextVar("first_member", default=0)


def member_keys(keys: Key[Array, "*shape"], members: int) -> Key[Array, "member *shape"]:
    """Keys for the members at hand. Each depends on its member's number in the whole ensemble, and on nothing else."""
    fold_in = jax.vmap(jax.vmap(jax.random.fold_in, (0, None)), (None, 0))
    return fold_in(keys.ravel(), _FIRST_MEMBER.get() + jnp.arange(members)).reshape(members, *keys.shape)


def with_own_keys(
    function: Callable[[Key[Array, ""], PyTree], PyTree], key: Key[Array, ""], members: int, arrays: PyTree
) -> PyTree:
    """`function(key, part)` for each member at hand, which it sees as an ensemble of one."""
    keys = member_keys(key, members)
    with tracing_with(_FIRST_MEMBER, 0):
        return jax.vmap(function)(keys, arrays)


def for_each_member(state: PyTree, members: int) -> PyTree:
    """The same state along a new first axis."""
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (members, *leaf.shape)), state)


def member_shards() -> int:
    """Over how many devices the `shard_map` around us shards the members."""
    mesh = jax.sharding.get_abstract_mesh()
    return mesh.shape[MEMBERS] if MEMBERS in mesh.manual_axes else 1


def divisors(number: int) -> list[int]:
    return [count for count in range(1, number + 1) if number % count == 0]


def largest_divisor(number: int, most: int) -> int:
    return max(count for count in divisors(number) if count <= most)


def map_members(function: Callable[[int, PyTree], PyTree], members: int, arrays: PyTree, most: int | None) -> PyTree:
    """`function(count, part)` for each chunk of this device's `members`, which lead `arrays`; stacked by chunk."""
    first = lax.axis_index(MEMBERS) * members if member_shards() > 1 else 0
    count = largest_divisor(members, most or members)

    def run(chunk: tuple[Array | int, PyTree]) -> PyTree:
        with tracing_with(_FIRST_MEMBER, chunk[0]):
            return function(count, chunk[1])

    if count == members:
        return jax.tree.map(lambda result: jnp.asarray(result)[None], run((first, arrays)))
    parts = jax.tree.map(lambda array: array.reshape(-1, count, *array.shape[1:]), arrays)
    return lax.map(jax.checkpoint(run, prevent_cse=False), (first + jnp.arange(0, members, count), parts))


def join_chunks(results: PyTree) -> PyTree:
    """Results of `map_members` that had members on their first axis."""
    return jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]), results)
