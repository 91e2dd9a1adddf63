"""The readouts: final states at the read positions become each question's logits.

Each is the backbone's own opinion plus a learned part that starts at zero. For an option or a level that
opinion is how much the backbone wants to write its name after "Answer:"; for a noul, "yes" against "no".

Shapes: R read positions, E model width, Q questions, K the most outcomes, P options and levels, N nouls.
"""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from branchwise.model.network import Head
from branchwise.model.tokenizer import SafeTokenizer
from branchwise.model.tree.forest import Segment
from branchwise.model.tree.probes import Probes, read_decisions
from branchwise.model.tree.reads import blank_logits, index_reads
from branchwise.model.tree.render import RenderedQuestion
from branchwise.model.tree.set_attention import SetAttention

POINTER_WIDTH = 256


class CausalHead(Head):
    """Turns the backbone's final states at the read positions into each question's logits.

    It is called with those states, the questions, and the segments in the order of their reads. It returns
    fp32 logits (Q, K), which are -inf past each question's outcomes. Every submodule runs even with nothing
    to do, because ZeRO-3 needs all ranks to call the same ones.
    """

    def __init__(self, lm_head: nn.Linear) -> None:
        super().__init__()
        # A module, not a bare weight: ZeRO-3 gathers a parameter only when its module is called.
        self.vocabulary = nn.Embedding(lm_head.out_features, lm_head.in_features, device="meta")
        self.vocabulary.weight = lm_head.weight.requires_grad_(False)
        self.probes = Probes()

    def read(
        self, states_RW: Tensor, questions: Sequence[RenderedQuestion], segments: Sequence[Segment]
    ) -> Tensor:
        """Returns the logits, from the states at the probes' layers and then the final ones, side by side."""
        if not self.probes.taps:
            return self(states_RW, questions, segments)
        width = self.vocabulary.embedding_dim
        states_QLE = read_decisions(states_RW, width, questions, segments)
        return self.probes.apply(self(states_RW[:, -width:], questions, segments), states_QLE, questions)

    def stored(self) -> Mapping[str, Tensor]:
        return {**self.learned(), **self.probes.stored()}

    def learned(self) -> dict[str, nn.Parameter]:
        return {name: value for name, value in self.named_parameters() if not name.startswith("vocabulary.")}

    def load_learned(self, weights: Mapping[str, Tensor]) -> None:
        self.load_state_dict(
            {**self.probes.take_stored(weights), "vocabulary.weight": self.vocabulary.weight}
        )

    def embed(self, embeddings: nn.Module, tokens_T: Tensor) -> Tensor:
        """Returns the backbone's input, for which a head may hold some tokens' embeddings itself."""
        return embeddings(tokens_T)


class TreeHead(CausalHead):
    """The pointer and leaf readouts of Branchwise's own template."""

    yes_no_tokens: Tensor

    def __init__(self, lm_head: nn.Linear, tokenizer: SafeTokenizer) -> None:
        super().__init__(lm_head)
        width = lm_head.in_features
        self.query = nn.Linear(width, POINTER_WIDTH, bias=False)
        self.key = nn.Linear(width, POINTER_WIDTH, bias=False)
        self.leaf = nn.Linear(width, 1)
        for parameter in (self.query.weight, *self.leaf.parameters()):
            nn.init.zeros_(parameter)
        self.set_attention: SetAttention | None = None
        words = [[tokenizer.encode(word)[0] for word in side] for side in ((" yes", " Yes"), (" no", " No"))]
        self.register_buffer("yes_no_tokens", torch.tensor(words), persistent=False)

    def add_set_attention(self) -> None:
        if self.set_attention is None:
            self.set_attention = SetAttention(self.leaf.in_features)

    def forward(
        self, states_RE: Tensor, questions: Sequence[RenderedQuestion], segments: Sequence[Segment]
    ) -> Tensor:
        index = index_reads(questions, segments).to(states_RE.device)
        states_RE = states_RE.float()
        normed_RE = F.rms_norm(states_RE, states_RE.shape[-1:], eps=1e-6).to(self.query.weight.dtype)

        owners = torch.repeat_interleave(index.name_lengths, output_size=len(index.name_tokens))
        name_sums = states_RE.new_zeros(len(index.name_lengths), states_RE.shape[1])
        name_sums.index_add_(0, owners, self.vocabulary(index.name_tokens).float())
        names = name_sums / index.name_lengths.clamp(min=1)[:, None]
        queries = self.query(normed_RE).float()
        keys = self.key(normed_RE).float()
        leaf_R = self.leaf(normed_RE)[:, 0].float()

        decision_P, option_rows_P, name_P, is_leaf_P, option_slots_P = index.options_P5.T
        options_P = (
            (states_RE[decision_P] * names[name_P]).sum(-1)
            + (queries[decision_P] * keys[option_rows_P]).sum(-1) / POINTER_WIDTH**0.5
            + leaf_R[option_rows_P] * is_leaf_P
        )
        rows_N, noul_slots_N = index.nouls_N2.T
        yes, no = self.vocabulary(self.yes_no_tokens).float().mean(1)
        nouls_N = states_RE[rows_N] @ (yes - no) + leaf_R[rows_N]

        real_QK = index.real_QK
        blank = blank_logits(real_QK)
        slots = torch.cat([option_slots_P, noul_slots_N])
        logits_QK = blank.index_put((slots,), torch.cat([options_P, nouls_N])).view_as(real_QK)
        if self.set_attention is None:
            return logits_QK
        rows_QK = (
            option_rows_P.new_zeros(len(blank)).index_put((option_slots_P,), option_rows_P).view_as(real_QK)
        )
        shifts = self.set_attention(normed_RE[rows_QK[index.sets]], real_QK[index.sets])
        return logits_QK.index_put((index.sets,), shifts.float(), accumulate=True)
