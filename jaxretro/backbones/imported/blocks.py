"""What follows from a graph's structure: the blocks that a gradient recomputes, and where precision matters."""

import math
from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import NamedTuple

from jaxretro.backbones.imported.graph import Graph
from jaxretro.backbones.imported.ops import OPS


class Block(NamedTuple):
    """A run of nodes, the values that it takes from outside, and those of its own that are read later."""

    nodes: Graph
    takes: list[str]
    gives: list[str]


def split_into_blocks(graph: Graph) -> list[Block]:
    """A gradient holds every block's inputs and one block's activations, so their number is a square root."""
    last_read = {name: index for index, node in enumerate(graph) for name in node.reads} | {graph[-1].name: len(graph)}
    changes = [0] * (len(graph) + 1)
    for index, node in enumerate(graph):
        changes[index] += node.type.size
        changes[last_read.get(node.name, index)] -= node.type.size
    alive = list(accumulate(changes))
    varying = _reached_from(graph, ["x"])
    work = list(accumulate(node.type.size * (node.name in varying) for node in graph))
    count = math.isqrt(2 * sum(OPS[node.op].kind == "product" for node in graph))

    # Near each multiple of an equal share, the cut that the least crosses.
    cuts: dict[int, int] = {}
    for index in range(len(graph) - 1):
        share = round(count * work[index] / max(work[-1], 1))
        if 0 < share < count and alive[index] < alive[cuts.setdefault(share, index)]:
            cuts[share] = index

    def block(start: int, stop: int) -> Block:
        own = dict.fromkeys(node.name for node in graph[start:stop])
        takes = dict.fromkeys(name for node in graph[start:stop] for name in node.reads if name not in own)
        return Block(graph[start:stop], list(takes), [name for name in own if last_read.get(name, 0) >= stop])

    return [block(*ends) for ends in pairwise([0, *(index + 1 for index in cuts.values()), len(graph)])]


def sensitive_nodes(graph: Graph) -> set[str]:
    """Those that stay in float32: the first and last products, which touch the fields, and all that ignores them."""
    first, last = {"x"}, {graph[-1].name}
    sensitive = {node.name for node in graph} - _reached_from(graph, ["x"])
    for node in graph:
        if not first.isdisjoint(node.reads):
            (sensitive if OPS[node.op].kind == "product" else first).add(node.name)
    for node in reversed(graph):
        if node.name in last and OPS[node.op].kind != "product":
            last.update(node.reads)
    return sensitive | last


def _reached_from(graph: Graph, names: Iterable[str]) -> set[str]:
    reached = set(names)
    for node in graph:
        if not reached.isdisjoint(node.reads):
            reached.add(node.name)
    return reached
