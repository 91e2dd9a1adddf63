"""A step's records become packs, dealt to the workers. All randomness is keyed by seed and step."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from branchwise.contract.records import Record, stable_hash
from branchwise.contract.requests import Choice
from branchwise.model.batching import fill_packs
from branchwise.model.forest import Forest
from branchwise.model.render import Rendered, Renderer
from branchwise_pipelines.train.schedule import Step


@dataclass(frozen=True)
class Example:
    row: int
    record: Record
    rendered: Rendered


def shuffle_options(record: Record, seed: int, step: int) -> None:
    """One order per step and menu: an order per record would stop records sharing their menu."""
    for question in record.questions.values():
        if isinstance(question, Choice):
            options = list(question.criteria.items())
            menu = stable_hash("\0".join(question.criteria)) % 2**64
            order = np.random.default_rng([seed, step, menu]).permutation(len(options))
            question.criteria = dict(options[index] for index in order)


def make_examples(records: Sequence[Record], step: Step, renderer: Renderer, seed: int) -> list[Example]:
    for record in records if step.stage.shuffle_options else ():
        shuffle_options(record, seed, step.number)
    return [
        Example(row, record, renderer.render(record)) for row, record in zip(step.rows, records, strict=True)
    ]


def _roots(example: Example) -> list[bytes]:
    """The longest first, which is a menu where there is one."""
    roots = {root.key: len(root.tokens) for *_, root in (path.lineage() for path in example.rendered.paths)}
    return sorted(roots, key=lambda key: -roots[key])


def deal(examples: Sequence[Example], num_workers: int, pack_tokens: int) -> list[list[list[Example]]]:
    """Each worker's packs. Records that share a root stay together, and workers get near-equal tokens."""
    ordered = sorted(examples, key=_roots)
    segments = [Forest(example.rendered.paths).depth_first() for example in ordered]
    users = Counter(segment.key for own in segments for segment in own)
    costs = [sum(len(segment.tokens) / users[segment.key] for segment in own) for own in segments]
    shares: list[list[Example]] = [[] for _ in range(num_workers)]
    dealt, total = 0.0, sum(costs)
    for example, cost in zip(ordered, costs, strict=True):
        shares[int((dealt + cost / 2) / total * num_workers)].append(example)
        dealt += cost
    return [list(fill_packs(share, lambda example: example.rendered, pack_tokens)) for share in shares]
