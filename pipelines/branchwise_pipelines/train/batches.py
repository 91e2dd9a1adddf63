"""A step's records become packs, dealt to the workers. All randomness is keyed by seed and step."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from branchwise.contract.records import Record
from branchwise.errors import TokenLimitError
from branchwise.model.batching import fill_packs
from branchwise.model.forest import Forest
from branchwise.model.network import DecisionModel
from branchwise.model.render import Rendered
from branchwise_pipelines.train.augment import Rewordings, shuffle_options, vary
from branchwise_pipelines.train.schedule import Step


@dataclass(frozen=True)
class Example:
    row: int
    record: Record
    rendered: Rendered


def make_examples(
    records: Sequence[Record], step: Step, model: DecisionModel, seed: int, rewordings: Rewordings
) -> list[Example]:
    def example(row: int, record: Record) -> Example:
        if step.stage.shuffle_options:
            shuffle_options(record, seed, step.number)
        return Example(row, record, model.renderer.render(record))

    examples = []
    for row, record in zip(step.rows, records, strict=True):
        varied = vary(
            record, (seed, step.number, row), step.stage.augment, rewordings, model.spec, model.encoder
        )
        try:
            examples.append(example(row, varied))
        except TokenLimitError:  # it only just fitted
            examples.append(example(row, record))
    return examples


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
