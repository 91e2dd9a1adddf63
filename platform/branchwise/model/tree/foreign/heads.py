"""The foreign templates' readouts.

Shapes: R read positions, E model width, Q questions, K the most outcomes, P labels or options, T tokens,
U the uses of labels by outcomes.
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
# That of a value which may lie anywhere within one level.
LEVEL_VARIANCE = 1 / 12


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
        index: list[tuple[int, ...]] = []
        uses = []
        weights = []
        for number, question in enumerate(questions):
            for path, labelling in zip(question.paths, question.labellings, strict=True):
                (read,) = read_rows.get_last(path, 1)
                first = len(index)
                is_fork = labelling.outcomes is not None
                labels = zip(labelling.tokens, labelling.rows, strict=True)
                index += [(read, token, row, first, is_fork) for token, row in labels]
                shared = labelling.outcomes or [(outcome,) for outcome in range(question.num_outcomes)]
                for label, outcomes in enumerate(shared, first):
                    uses += [(label, number * width + outcome) for outcome in outcomes]
                    weights += [labelling.weight] * len(outcomes)
        device = states_RE.device
        reads_P, tokens_P, rows_P, firsts_P, is_fork_P = torch.tensor(index, device=device).T
        labels_U, slots_U = torch.tensor(uses, device=device).T

        states_PE = states_RE.float()[reads_P]
        learned = self.labels(rows_P).float()
        logits_P = (states_PE * learned[:, :-1]).sum(-1) + learned[:, -1]
        if self._uses_vocabulary:
            logits_P = (states_PE * self.vocabulary(tokens_P).float()).sum(-1) + CHANGE_GAIN * logits_P
        if self._softcap:
            logits_P = self._softcap * torch.tanh(logits_P / self._softcap)
        logits_P = logits_P - is_fork_P * _log_sum_exp(logits_P, firsts_P)
        real_QK = (torch.arange(width) < torch.tensor(counts)[:, None]).to(device)
        weighted_U = logits_P[labels_U] * torch.tensor(weights, device=device)
        logits_QK = blank_logits(real_QK).index_add(0, slots_U, weighted_U).view_as(real_QK)
        scales = [number for number, question in enumerate(questions) if _is_scale_in_words(question)]
        if not scales:
            return logits_QK
        rows = torch.tensor(scales, device=device)
        return logits_QK.index_copy(0, rows, _peak_at_mean(logits_QK[rows]))


def _is_scale_in_words(question: RenderedQuestion) -> bool:
    is_scale = question.type == "score" and question.num_outcomes > 2
    return is_scale and question.labellings[0].outcomes is not None


def _peak_at_mean(logits_QK: Tensor) -> Tensor:
    """Returns a normal curve with the same mean and spread.

    A model hedges between a scale's ends and its middle, so its mean level is far better than its top one.
    """
    levels_K = torch.arange(logits_QK.shape[1], device=logits_QK.device)
    p_QK = logits_QK.softmax(1)
    squares_QK = (levels_K - (p_QK * levels_K).sum(1, keepdim=True)).square()
    variances_Q1 = (p_QK * squares_QK).sum(1, keepdim=True) + LEVEL_VARIANCE
    return (-squares_QK / (2 * variances_Q1)).masked_fill(logits_QK.isinf(), -torch.inf)


def _log_sum_exp(logits_P: Tensor, groups_P: Tensor) -> Tensor:
    """Returns that of each logit's group."""
    tops_P = logits_P.detach().scatter_reduce(0, groups_P, logits_P.detach(), "amax")[groups_P]
    sums_P = torch.zeros_like(logits_P).index_add(0, groups_P, (logits_P - tops_P).exp())
    return tops_P + sums_P[groups_P].log()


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
        stored = super().stored()
        return stored if self.embeddings is None else {**stored, "embeddings": self.embeddings}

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
