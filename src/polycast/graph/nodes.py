"""The graph: five kinds of node over flat vectors. A vector's entries are its elements.

A node refers to earlier nodes by index. Node 0 is the input and the last node is the output.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from polycast.base.arrays import Floats
from polycast.graph.functions import Function
from polycast.graph.maps import Map

# A free Select may take any element whose key is within this distance of the largest.
MAX_PIVOT_DEFICIT = 30.0


@dataclass(frozen=True, eq=False)
class Input:
    size: int

    @property
    def sources(self) -> tuple[int, ...]:
        return ()

    def with_sources(self, sources: list[int]) -> Self:
        return self


@dataclass(frozen=True, eq=False)
class Linear:
    """bias + Σ map(source) over the terms. With no terms it is a constant."""

    size: int
    terms: tuple[tuple[int, Map], ...]
    bias: Floats | None = None

    @property
    def sources(self) -> tuple[int, ...]:
        return tuple(source for source, _ in self.terms)

    def with_sources(self, sources: list[int]) -> Self:
        maps = (linear_map for _, linear_map in self.terms)
        return replace(self, terms=tuple(zip(sources, maps, strict=True)))


@dataclass(frozen=True, eq=False)
class Elementwise:
    """function(source), elementwise. `label` names the model's operation in messages."""

    size: int
    source: int
    function: Function
    label: str = ""
    argument_range: tuple[float, float] = (-math.inf, math.inf)  # holds by construction

    @property
    def sources(self) -> tuple[int, ...]:
        return (self.source,)

    def with_sources(self, sources: list[int]) -> Self:
        return replace(self, source=sources[0])

    @property
    def title(self) -> str:
        return f"{self.function.name} in {self.label}" if self.label else self.function.name


@dataclass(frozen=True, eq=False)
class Product:
    """left · right, elementwise."""

    size: int
    left: int
    right: int
    value_range: tuple[float, float] = (-math.inf, math.inf)  # holds by construction

    @property
    def sources(self) -> tuple[int, ...]:
        return self.left, self.right

    def with_sources(self, sources: list[int]) -> Self:
        return replace(self, left=sources[0], right=sources[1])


@dataclass(frozen=True, eq=False)
class Select:
    """From each `group` of consecutive elements, the value whose key is largest.

    A tie goes to the first. With keys == values this is a maximum. If `free`, the model's output is
    the same whichever element is taken: the choice only keeps a softmax in range, and is no kink.
    """

    size: int
    keys: int
    values: int
    group: int
    free: bool = False
    label: str = ""

    @property
    def sources(self) -> tuple[int, ...]:
        return self.keys, self.values

    def with_sources(self, sources: list[int]) -> Self:
        return replace(self, keys=sources[0], values=sources[1])

    @property
    def title(self) -> str:
        return f"max in {self.label}" if self.label else "max"


type Node = Input | Linear | Elementwise | Product | Select


@dataclass(frozen=True, eq=False)
class Graph:
    nodes: tuple[Node, ...]

    @property
    def n_inputs(self) -> int:
        return self.nodes[0].size

    @property
    def n_outputs(self) -> int:
        return self.nodes[-1].size

    @cached_property
    def max_width(self) -> int:
        return max(node.size for node in self.nodes)

    @cached_property
    def last_uses(self) -> tuple[tuple[int, ...], ...]:
        """For each node, the nodes that nothing after it reads."""
        last_reader = {source: i for i, node in enumerate(self.nodes) for source in node.sources}
        last_uses: list[list[int]] = [[] for _ in self.nodes]
        for source, reader in last_reader.items():
            last_uses[reader].append(source)
        return tuple(map(tuple, last_uses))
