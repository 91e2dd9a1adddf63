"""Dividing a step's examples among the workers, in packs of near-equal cost."""

import heapq
import math
from collections import Counter
from collections.abc import Iterator, Sequence

from branchwise_pipelines.train.data.batches import Example, count_tokens

ExamplePack = list[Example]


def _in_runs(examples: Sequence[Example], costs: Sequence[float], count: int) -> list[ExamplePack]:
    """Returns packs that keep neighbours together, and so keep menus shared."""
    packs: list[ExamplePack] = [[] for _ in range(count)]
    dealt = 0.0
    total = sum(costs)
    for example, cost in zip(examples, costs, strict=True):
        packs[int((dealt + cost / 2) / total * count)].append(example)
        dealt += cost
    return packs


def _largest_first(examples: Sequence[Example], costs: Sequence[float], count: int) -> list[ExamplePack]:
    """Returns packs filled largest first, which evens out records of very different lengths."""
    packs: list[ExamplePack] = [[] for _ in range(count)]
    loads = [(0.0, number) for number in range(count)]
    for example, cost in sorted(zip(examples, costs, strict=True), key=lambda pair: -pair[1]):
        load, number = loads[0]
        packs[number].append(example)
        heapq.heapreplace(loads, (load + cost, number))
    return packs


def pack_rounds(examples: Sequence[Example], num_workers: int, pack_tokens: int) -> list[list[ExamplePack]]:
    """Returns rounds, each with a pack for every worker. Only a lone example may exceed the budget.

    The last round may be short of packs.
    """
    ordered = sorted(examples, key=lambda example: example.rendered.affinity_key)
    # A part that several examples share is charged to them equally.
    users = Counter(key for example in ordered for key in example.rendered.parts)
    costs = [
        sum(tokens / users[key] for key, tokens in example.rendered.parts.items()) for example in ordered
    ]

    def plans(count: int) -> Iterator[tuple[int, list[ExamplePack]]]:
        """Yields the plans that fit, with their time: a round lasts as long as its largest pack."""
        for split in (_in_runs, _largest_first):
            sized = [(count_tokens(pack), pack) for pack in split(ordered, costs, count) if pack]
            sized.sort(key=lambda pair: -pair[0])
            if all(tokens <= pack_tokens or len(pack) == 1 for tokens, pack in sized):
                yield sum(tokens for tokens, _ in sized[::num_workers]), [pack for _, pack in sized]

    rounds = math.ceil(sum(min(cost, pack_tokens) for cost in costs) / (num_workers * pack_tokens))
    while not (fitting := list(plans(rounds * num_workers))):
        rounds = math.ceil(rounds * 1.1)
    _, packs = min(fitting, key=lambda plan: plan[0])
    return [packs[start : start + num_workers] for start in range(0, len(packs), num_workers)]


def packs_of_rank(rounds: Sequence[Sequence[ExamplePack]], rank: int) -> Iterator[tuple[ExamplePack, bool]]:
    """Yields a pack each round, and whether it counts. A worker that skipped a round would hang the rest."""
    for packs in rounds:
        if rank < len(packs):
            yield packs[rank], True
        else:
            yield [min(packs[-1], key=lambda example: example.rendered.compute_tokens)], False
