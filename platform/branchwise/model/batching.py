"""Grouping requests or records into passes by the tokens of their merged forest."""

from collections.abc import Callable, Container, Iterable, Iterator
from typing import TypeVar

from branchwise.model.forest import Forest
from branchwise.model.render import Rendered

Item = TypeVar("Item")


def fill_packs(
    items: Iterable[Item], rendered: Callable[[Item], Rendered], budget: int, cached: Container[bytes] = ()
) -> Iterator[list[Item]]:
    """In order. Shared tokens count once, cached ones not at all; an item over the budget goes alone."""
    pack: list[Item] = []
    forest, tokens = Forest(), 0
    for item in items:
        tokens += forest.cost_of(rendered(item).paths, cached)
        if pack and tokens > budget:
            yield pack
            pack, forest = [], Forest()
            tokens = forest.cost_of(rendered(item).paths, cached)
        pack.append(item)
        forest.add(rendered(item).paths)
    if pack:
        yield pack
