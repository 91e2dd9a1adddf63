"""The readouts: final states at the read positions become each question's logits.

Each is the backbone's own opinion plus a learned part that starts at zero.

Shapes: R read positions, E model width, Q questions, K the most outcomes, P pointer options, L leaves.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from branchwise.model.forest import Segment
from branchwise.model.render import RenderedQuestion
from branchwise.model.tokens import TextEncoder, Tokens

POINTER_WIDTH = 256


@dataclass(frozen=True)
class ReadIndex:
    """Which states each logit takes, and its slot in the flattened (Q, K) result."""

    decision_rows_P: Tensor
    option_rows_P: Tensor
    names_P: Tensor
    name_tokens: Tensor
    name_lengths: Tensor
    leaf_rows_L: Tensor
    slots: Tensor
    """The pointer options' slots, then the leaves'."""
    outcomes_Q: Tensor

    def to(self, device: torch.device) -> "ReadIndex":
        return ReadIndex(*(getattr(self, field.name).to(device) for field in fields(self)))


def index_reads(questions: Sequence[RenderedQuestion], segments: Iterable[Segment]) -> ReadIndex:
    """`segments` are in the order in which their reads were stacked."""
    rows: dict[bytes, range] = {}
    next_row = 0
    for segment in segments:
        rows[segment.key] = range(next_row, next_row + len(segment.reads))
        next_row += len(segment.reads)

    def path_rows(path: Segment, count: int) -> list[int]:
        found: list[int] = []
        for segment in path.lineage():
            if segment.reads:
                found[:0] = rows[segment.key]
            if len(found) == count:
                break
        return found

    width = max(question.num_outcomes for question in questions)
    name_ids: dict[Tokens, int] = {}
    decisions: list[int] = []
    options: list[int] = []
    names: list[int] = []
    leaves: list[int] = []
    pointer_slots: list[int] = []
    leaf_slots: list[int] = []
    for number, question in enumerate(questions):
        slots = range(number * width, number * width + question.num_outcomes)
        if question.readout == "pointer":
            *option_rows, decision = path_rows(question.paths[0], question.num_outcomes + 1)
            options += option_rows
            decisions += [decision] * len(option_rows)
            names += [name_ids.setdefault(name, len(name_ids)) for name in question.option_names]
            pointer_slots += slots
        else:
            leaves += [path_rows(path, 1)[0] for path in question.paths]
            # A noul has one leaf for two outcomes: "no" keeps the logit 0.
            leaf_slots += slots[-len(question.paths) :]

    columns = (
        decisions,
        options,
        names,
        [token for name in name_ids for token in name],
        [len(name) for name in name_ids],
        leaves,
        pointer_slots + leaf_slots,
        [question.num_outcomes for question in questions],
    )
    return ReadIndex(*(torch.tensor(column, dtype=torch.long) for column in columns))


class Head(nn.Module):
    yes_no_tokens: Tensor

    def __init__(self, output_embeddings: nn.Parameter, encoder: TextEncoder) -> None:
        super().__init__()
        # A module, not a bare weight: ZeRO-3 gathers a parameter only when its module is called.
        vocabulary_size, width = output_embeddings.shape
        self.vocabulary = nn.Embedding(vocabulary_size, width, device="meta")
        self.vocabulary.weight = output_embeddings.requires_grad_(False)
        self.query = nn.Linear(width, POINTER_WIDTH, bias=False)
        self.key = nn.Linear(width, POINTER_WIDTH, bias=False)
        self.leaf = nn.Linear(width, 1)
        for parameter in (self.query.weight, *self.leaf.parameters()):
            nn.init.zeros_(parameter)
        words = [[encoder.encode(word)[0] for word in side] for side in ((" yes", " Yes"), (" no", " No"))]
        self.register_buffer("yes_no_tokens", torch.tensor(words), persistent=False)

    def learned(self) -> dict[str, nn.Parameter]:
        return {name: value for name, value in self.named_parameters() if not name.startswith("vocabulary.")}

    def forward(self, states_RE: Tensor, index: ReadIndex) -> Tensor:
        """Returns fp32 logits (Q, K), -inf past each question's outcomes.

        Every submodule runs even with nothing to do, because ZeRO-3 needs all ranks to call the same ones.
        """
        index = index.to(states_RE.device)
        states_RE = states_RE.float()
        normed_RE = F.rms_norm(states_RE, states_RE.shape[-1:], eps=1e-6).to(self.query.weight.dtype)

        owners = torch.repeat_interleave(index.name_lengths)
        name_sums = states_RE.new_zeros(len(index.name_lengths), states_RE.shape[1])
        name_sums.index_add_(0, owners, self.vocabulary(index.name_tokens).float())
        names = name_sums / index.name_lengths.clamp(min=1)[:, None]
        queries, keys = self.query(normed_RE).float(), self.key(normed_RE).float()
        pointer_P = (states_RE[index.decision_rows_P] * names[index.names_P]).sum(-1)
        pointer_P += (queries[index.decision_rows_P] * keys[index.option_rows_P]).sum(-1) / POINTER_WIDTH**0.5

        yes, no = self.vocabulary(self.yes_no_tokens).float().mean(1)
        leaf_L = (states_RE @ (yes - no) + self.leaf(normed_RE)[:, 0].float())[index.leaf_rows_L]

        real_QK = (
            torch.arange(int(index.outcomes_Q.max()), device=states_RE.device) < index.outcomes_Q[:, None]
        )
        blank = torch.where(real_QK, 0.0, -torch.inf).flatten()
        return blank.index_put((index.slots,), torch.cat([pointer_P, leaf_L])).view_as(real_QK)
