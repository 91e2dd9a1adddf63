"""Dealing examples to the workers, in packs of near-equal cost."""

import heapq
import math
from collections import Counter
from collections.abc import Iterator, Sequence

from branchwise_pipelines.train.batches import Example, forest_of

Pack = list[Example]


def _roots(example: Example) -> list[bytes]:
    """The longest first, which is a menu where there is one."""
    roots = {root.key: len(root.tokens) for *_, root in (path.lineage() for path in example.rendered.paths)}
    return sorted(roots, key=lambda key: -roots[key])


def _in_runs(examples: Sequence[Example], costs: Sequence[float], count: int) -> list[Pack]:
    """Keeps neighbours together, and so keeps menus shared."""
    packs: list[Pack] = [[] for _ in range(count)]
    dealt, total = 0.0, sum(costs)
    for example, cost in zip(examples, costs, strict=True):
        packs[int((dealt + cost / 2) / total * count)].append(example)
        dealt += cost
    return packs


def _largest_first(examples: Sequence[Example], costs: Sequence[float], count: int) -> list[Pack]:
    """Evens out records of very different lengths."""
    packs: list[Pack] = [[] for _ in range(count)]
    loads = [(0.0, number) for number in range(count)]
    for example, cost in sorted(zip(examples, costs, strict=True), key=lambda pair: -pair[1]):
        load, number = loads[0]
        packs[number].append(example)
        heapq.heapreplace(loads, (load + cost, number))
    return packs


def deal(examples: Sequence[Example], num_workers: int, pack_tokens: int) -> list[list[Pack]]:
    """Rounds, each with a pack for every worker. Only a lone example may exceed the budget.

    The last round may be short of packs.
    """
    ordered = sorted(examples, key=_roots)
    segments = [forest_of([example]).depth_first() for example in ordered]
    users = Counter(segment.key for own in segments for segment in own)
    costs = [sum(len(segment.tokens) / users[segment.key] for segment in own) for own in segments]

    def plans(count: int) -> Iterator[tuple[int, list[Pack]]]:
        """Those that fit, with their time: a round lasts as long as its largest pack."""
        for split in (_in_runs, _largest_first):
            sized = [(forest_of(pack).num_tokens, pack) for pack in split(ordered, costs, count) if pack]
            sized.sort(key=lambda pair: -pair[0])
            if all(tokens <= pack_tokens or len(pack) == 1 for tokens, pack in sized):
                yield sum(tokens for tokens, _ in sized[::num_workers]), [pack for _, pack in sized]

    rounds = math.ceil(sum(min(cost, pack_tokens) for cost in costs) / (num_workers * pack_tokens))
    while not (found := list(plans(rounds * num_workers))):
        rounds = math.ceil(rounds * 1.1)
    _, packs = min(found, key=lambda plan: plan[0])
    return [packs[start : start + num_workers] for start in range(0, len(packs), num_workers)]


def own_packs(rounds: Sequence[Sequence[Pack]], rank: int) -> Iterator[tuple[Pack, bool]]:
    """One a round, and whether it counts. A worker that skipped a round would hang the rest."""
    for packs in rounds:
        if rank < len(packs):
            yield packs[rank], True
        else:
            yield [min(packs[-1], key=lambda example: example.rendered.forest_tokens)], False
