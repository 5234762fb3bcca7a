"""All of an imported network but its arrays, and how it maps back to the PyTorch module."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from jaxretro._util.settings import settings
from jaxretro.backbones.imported.graph import DType, Graph, Ref, Type, parse_graph

Predicts = Literal["state", "change", "scaled_change"]


@settings
class Weight:
    """One array, in PyTorch's own layout.

    Attributes:
        keys: its names in the module's `state_dict`: several if it is tied, and none for a constant of the graph.
        trained: whether it is a parameter that training changes.
    """

    keys: tuple[str, ...]
    shape: tuple[PositiveInt, ...]
    dtype: DType
    trained: bool

    def __post_init__(self) -> None:
        if self.trained and self.dtype not in ("float32", "complex64"):
            raise ValueError(f"a weight in {self.dtype} cannot be trained")


@settings
class Site:
    """Where noise enters: a module's output `y`, or the first item of it, becomes `y * (1 + scale) + shift`.

    Attributes:
        path: the module's name in `named_modules`, which is empty for the whole module.
        call: which of its calls in one forward pass, from 0.
        axis: the axis of `y` that holds the `channels`.
        batch_axis: the axis that holds the samples, as `(outer, batch, the rest)` flattened.
        in_decoder: whether it lies in a U-Net's decoder, which by default takes no noise.
    """

    path: str
    call: NonNegativeInt
    axis: NonNegativeInt
    channels: PositiveInt
    batch_axis: NonNegativeInt = 0
    outer: PositiveInt = 1
    in_decoder: bool = False

    def __str__(self) -> str:
        call = f" (call {self.call + 1})" * (self.call > 0)
        name = self.path or "the module's result"
        return f"{name}{call}: {self.channels} channels on axis {self.axis}" + ", in the decoder" * self.in_decoder


@settings
class ImportedConfig:
    """The module takes `(batch, inputs, *grid)`, and `(batch, scalar)` too if there are `scalars`.

    Attributes:
        module: the name of its class, for people to read.
        inputs: `history` times the channels, oldest frame first, and then the constant fields.
        predicts: whether it gives the next `state`; the `change` to it, in the state's units; or that change
            standardised by its own mean and scale, `scaled_change`.
        scalars: the names of those that it takes, unscaled.
        graph: one operation per line, for a batch of one.
    """

    module: str
    grid: Annotated[tuple[PositiveInt, ...], Field(min_length=1, max_length=3)]
    inputs: PositiveInt
    history: PositiveInt
    predicts: Predicts
    scalars: tuple[str, ...]
    sites: tuple[Site, ...]
    weights: tuple[Weight, ...]
    graph: tuple[str, ...]

    def __post_init__(self) -> None:
        uses = [(site.axis, Ref(f"scale{index}"), Ref(f"shift{index}")) for index, site in enumerate(self.sites)]
        noise = {each.name for _, *vectors in uses for each in vectors}
        for node in self.parsed():
            if node.op == "modulate" and (node.arguments[1:] not in uses or node.reads[0] in noise):
                raise ValueError(f"{node.name} in the graph fits none of the noise sites")
            if node.op != "modulate" and not noise.isdisjoint(node.reads):
                raise ValueError(f"{node.name} in the graph reads noise, which only modulate may")

    def parsed(self) -> Graph:
        given = {"x": Type("float32", (1, self.inputs, *self.grid))}
        given |= {"scalars": Type("float32", (1, len(self.scalars)))} if self.scalars else {}
        given |= {f"w{index}": Type(each.dtype, each.shape) for index, each in enumerate(self.weights)}
        for index, site in enumerate(self.sites):
            given |= dict.fromkeys((f"scale{index}", f"shift{index}"), Type("float32", (site.channels,)))
        return parse_graph(self.graph, tuple(given.items()))
