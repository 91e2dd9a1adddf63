"""Grouping requests or records into passes by the tokens of their merged forest."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from branchwise.model.forest import Forest
from branchwise.model.render import Rendered

Item = TypeVar("Item")


def fill_packs(
    items: Iterable[Item], rendered: Callable[[Item], Rendered], budget: int
) -> Iterator[list[Item]]:
    """Keeps the order. Shared tokens count once, and an item over the budget goes alone."""
    pack: list[Item] = []
    forest = Forest()
    for item in items:
        if pack and forest.num_tokens + forest.cost_of(rendered(item).paths) > budget:
            yield pack
            pack, forest = [], Forest()
        pack.append(item)
        forest.add(rendered(item).paths)
    if pack:
        yield pack
