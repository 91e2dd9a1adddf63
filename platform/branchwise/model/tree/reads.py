"""Which of a forest's read states each logit takes.

Shapes: Q questions, K the most outcomes, P options and levels, N nouls.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from branchwise.model.tokenizer import Tokens
from branchwise.model.tree.forest import Segment
from branchwise.model.tree.render import RenderedQuestion


class ReadRows:
    """Where each segment's read states are, when those of `segments` are stacked in order."""

    def __init__(self, segments: Iterable[Segment]) -> None:
        self._rows: dict[bytes, range] = {}
        next_row = 0
        for segment in segments:
            self._rows[segment.key] = range(next_row, next_row + len(segment.reads))
            next_row += len(segment.reads)

    def get_last(self, path: Segment, count: int) -> list[int]:
        """Returns the rows of the path's last `count` reads."""
        rows: list[int] = []
        for segment in path.lineage():
            if segment.reads:
                rows[:0] = self._rows[segment.key]
            if len(rows) >= count:
                break
        return rows


def blank_logits(real_QK: Tensor) -> Tensor:
    """Returns flattened logits that are 0 for each outcome, and -inf past them."""
    return torch.where(real_QK, 0.0, -torch.inf).flatten().float()


@dataclass(frozen=True)
class ReadIndex:
    """Which states each logit takes, and its slot in the flattened (Q, K) result."""

    options_P5: Tensor
    """Each option's decision row, own row, name, whether it is a leaf, and slot."""
    nouls_N2: Tensor
    """Each noul leaf's row, and the slot of its "yes". Its "no" keeps the logit 0."""
    name_tokens: Tensor
    name_lengths: Tensor
    real_QK: Tensor
    """Whether the question has that outcome."""
    sets: Tensor
    """The numbers of the questions that are a Choice read from leaves."""

    def to(self, device: torch.device) -> "ReadIndex":
        """It does not wait for the device, so the head's kernels are launched while the pass still runs."""
        return ReadIndex(*(getattr(self, field.name).to(device, non_blocking=True) for field in fields(self)))


def index_reads(questions: Sequence[RenderedQuestion], segments: Iterable[Segment]) -> ReadIndex:
    """Returns the rows that each logit reads. `segments` are in the order of their stacked reads."""
    path_rows = ReadRows(segments).get_last
    width = max(question.num_outcomes for question in questions)
    name_ids: dict[Tokens, int] = {}
    options: list[tuple[int, int, int, int, int]] = []
    nouls: list[tuple[int, int]] = []
    leaf_choices: list[int] = []
    for number, question in enumerate(questions):
        if question.type == "choice" and question.readout == "leaf":
            leaf_choices.append(number)
        if not question.option_names:
            nouls.append((path_rows(question.paths[0], 1)[0], number * width + 1))
            continue
        is_leaf = question.readout == "leaf"
        if is_leaf:
            pairs = [path_rows(path, 2) for path in question.paths]
        else:
            *option_rows, decision = path_rows(question.paths[0], question.num_outcomes + 1)
            pairs = [[decision, row] for row in option_rows]
        for outcome, (decision, row), name in zip(question.order, pairs, question.option_names, strict=True):
            name_id = name_ids.setdefault(name, len(name_ids))
            options.append((decision, row, name_id, is_leaf, number * width + outcome))

    def tensor(values: Sequence[Any]) -> Tensor:
        return torch.tensor(values, dtype=torch.long)

    return ReadIndex(
        options_P5=tensor(options).view(-1, 5),
        nouls_N2=tensor(nouls).view(-1, 2),
        name_tokens=tensor([token for name in name_ids for token in name]),
        name_lengths=tensor([len(name) for name in name_ids]),
        real_QK=torch.arange(width) < tensor([question.num_outcomes for question in questions])[:, None],
        sets=tensor(leaf_choices),
    )
