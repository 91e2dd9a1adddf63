"""The foreign templates' readouts.

Shapes: R read positions, E model width, Q questions, K the most outcomes, P labels or options, T tokens.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from branchwise.model.spec import BracketTemplate
from branchwise.model.tree.forest import Segment
from branchwise.model.tree.head import CausalHead
from branchwise.model.tree.reads import ReadRows, blank_logits, index_reads
from branchwise.model.tree.render import RenderedQuestion

# At an adapter's learning rate, a change to the labels' own rows would otherwise swamp the backbone's.
CHANGE_GAIN = 1 / 64


class LabelHead(CausalHead):
    """A label's logit is the language model's for its token plus a learned part, or that part alone."""

    def __init__(
        self, lm_head: nn.Linear, num_rows: int, uses_vocabulary: bool = True, softcap: float | None = None
    ) -> None:
        super().__init__(lm_head)
        self._uses_vocabulary = uses_vocabulary
        self._softcap = softcap
        # The last column is the bias.
        self.labels = nn.Embedding.from_pretrained(
            torch.zeros(num_rows, lm_head.in_features + 1), freeze=False
        )

    def forward(
        self, states_RE: Tensor, questions: Sequence[RenderedQuestion], segments: Sequence[Segment]
    ) -> Tensor:
        read_rows = ReadRows(segments)
        counts = [question.num_outcomes for question in questions]
        width = max(counts)
        index = []
        weights = []
        for number, question in enumerate(questions):
            for path, labelling in zip(question.paths, question.labellings, strict=True):
                (read,) = read_rows.get_last(path, 1)
                labels = enumerate(zip(labelling.tokens, labelling.rows, strict=True))
                index += [(read, token, row, number * width + outcome) for outcome, (token, row) in labels]
                weights += [labelling.weight] * question.num_outcomes
        device = states_RE.device
        reads_P, tokens_P, rows_P, slots_P = torch.tensor(index, device=device).T

        states_PE = states_RE.float()[reads_P]
        learned = self.labels(rows_P).float()
        logits_P = (states_PE * learned[:, :-1]).sum(-1) + learned[:, -1]
        if self._uses_vocabulary:
            logits_P = (states_PE * self.vocabulary(tokens_P).float()).sum(-1) + CHANGE_GAIN * logits_P
        if self._softcap:
            logits_P = self._softcap * torch.tanh(logits_P / self._softcap)
        real_QK = (torch.arange(width) < torch.tensor(counts)[:, None]).to(device)
        weighted_P = logits_P * torch.tensor(weights, device=device)
        return blank_logits(real_QK).index_add(0, slots_P, weighted_P).view_as(real_QK)


class BracketHead(CausalHead):
    """An option's logit is its key, read where it closes, times the query that is read at the decision."""

    delimiters: Tensor
    embeddings: Tensor | None

    def __init__(self, lm_head: nn.Linear, template: BracketTemplate) -> None:
        super().__init__(lm_head)
        width = lm_head.in_features
        self.query = nn.Linear(width, template.pointer_width)
        self.key = nn.Linear(width, template.pointer_width)
        self.register_buffer("delimiters", torch.tensor(template.delimiters), persistent=False)
        # They stay as published, so that a `head` stage leaves the backbone's states as they are.
        embeddings = torch.zeros(len(template.delimiters), width) if template.has_own_embeddings else None
        self.register_buffer("embeddings", embeddings)

    def stored(self) -> Mapping[str, Tensor]:
        return (
            self.learned() if self.embeddings is None else {**self.learned(), "embeddings": self.embeddings}
        )

    def embed(self, embeddings: nn.Module, tokens_T: Tensor) -> Tensor:
        if self.embeddings is None:
            return embeddings(tokens_T)
        is_own_T, indices_T = (tokens_T[:, None] == self.delimiters).max(1)
        # An added delimiter may lie past the backbone's rows.
        stock_TE = embeddings(tokens_T.masked_fill(is_own_T, 0))
        own_TE = self.embeddings[indices_T] * getattr(embeddings, "embed_scale", 1)
        return torch.where(is_own_T[:, None], own_TE.to(stock_TE.dtype), stock_TE)

    def forward(
        self, states_RE: Tensor, questions: Sequence[RenderedQuestion], segments: Sequence[Segment]
    ) -> Tensor:
        index = index_reads(questions, segments).to(states_RE.device)
        decisions_P, options_P, _, _, slots_P = index.options_P5.T
        states_RE = states_RE.to(self.query.weight.dtype)
        products = self.query(states_RE).float()[decisions_P] * self.key(states_RE).float()[options_P]
        logits_P = products.sum(-1) / self.key.out_features**0.5
        return blank_logits(index.real_QK).index_put((slots_P,), logits_P).view_as(index.real_QK)
