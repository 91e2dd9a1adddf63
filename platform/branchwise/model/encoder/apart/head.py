"""The `apart` head: a question's vectors become a linear classifier of a state's vector.

A logit is the backbone's own opinion, the scaled cosine of the state and the option, plus two learned parts
that start at zero. One belongs to an option that training saw, under its own question. The other is a map of
the option and the instructions, which serves any question. An option that training saw also gets the
blend's logit, which depends on the state alone.

Shapes: S states, P options, R rows of the table, W windows, L layers that are read, E model width, D = L * E,
C = E + 1, whose last column is the bias.
"""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from branchwise.model.encoder.apart.blend import Blend
from branchwise.model.encoder.apart.render import NO_ROW, ApartQuestion, WindowedText
from branchwise.model.encoder.layers import LayerStack
from branchwise.model.linear import LinearChange
from branchwise.model.network import Head
from branchwise.model.tokenizer import Tokens

# The inverse of the temperature at which most sentence encoders were trained.
OPINION_SCALE = 20.0
# Vectors have unit length. With these gains the head learns at the rates that suit an adapter.
TABLE_GAIN = 20.0
MAP_GAIN = 2.0


def window_sums(stack: LayerStack, windows: Sequence[Tokens], pooling: str, device: torch.device) -> Tensor:
    """Returns (W, L, E): the sum of each window's token states, in each layer that is read.

    Under `cls` pooling, the last layer's is its first state times its length.
    """
    pack = stack.pack(windows, device)
    starts_W = torch.from_numpy(pack.starts).to(device) if pooling == "cls" else None
    if starts_W is not None:
        lengths_W11 = torch.tensor([len(window) for window in windows], device=device)[:, None, None]
        if not stack.taps:
            return stack(pack, starts_W).float()[:, None] * lengths_W11
    states_TD = stack(pack).float()
    sums_WD = states_TD.new_zeros(len(windows), states_TD.shape[1]).index_add_(0, pack.owners_T, states_TD)
    sums_WLE = sums_WD.view(len(windows), len(stack.taps) + 1, -1)
    if starts_W is None:
        return sums_WLE
    return torch.cat([sums_WLE[:, :-1], states_TD[starts_W].view_as(sums_WLE)[:, -1:] * lengths_W11], 1)


def text_vectors(texts: Sequence[WindowedText], windows: Sequence[Tokens], sums_WLE: Tensor) -> Tensor:
    """Returns each text's unit vector in each layer. Its windows are pooled together."""
    indices = {window: index for index, window in enumerate(windows)}
    if all(len(text.windows) == 1 for text in texts):
        rows = [indices[text.windows[0]] for text in texts]
        return F.normalize(sums_WLE if rows == list(range(len(windows))) else sums_WLE[rows], dim=2)
    pairs = [(number, indices[window]) for number, text in enumerate(texts) for window in text.windows]
    owners_W, rows_W = torch.tensor(pairs, device=sums_WLE.device).T
    pooled = sums_WLE.new_zeros(len(texts), *sums_WLE.shape[1:]).index_add(0, owners_W, sums_WLE[rows_W])
    return F.normalize(pooled, dim=2)


def with_ones(vectors: Tensor) -> Tensor:
    """Appends the 1 that a classifier's bias multiplies."""
    return F.pad(vectors, (0, 1), value=1.0)


class ApartHead(Head):
    """Makes each question's classifier. It depends on no state, so an engine makes it once."""

    def __init__(self, width: int, num_rows: int) -> None:
        super().__init__()
        self.table = nn.Embedding.from_pretrained(torch.zeros(num_rows, width + 1), False, NO_ROW)
        self.map = nn.Linear(2 * width, width + 1, bias=False)
        nn.init.zeros_(self.map.weight)
        self.blend = Blend.empty(num_rows)

    def stored(self) -> Mapping[str, Tensor]:
        return {**self.learned(), **self.blend.stored()}

    def load_learned(self, weights: Mapping[str, Tensor]) -> None:
        self.blend = Blend.load(weights, self.table.num_embeddings)
        super().load_learned({name: weights[name] for name in weights.keys() - self.blend.stored().keys()})

    def keep_rows(self, rows: Sequence[int]) -> None:
        self.table = nn.Embedding.from_pretrained(self.table.weight.detach()[list(rows)], False, NO_ROW)
        self.blend = self.blend.keep_rows(rows)

    def state_features(self, vectors_SLE: Tensor, states: Sequence[WindowedText]) -> Tensor:
        """Returns what a classifier multiplies (S, C), and after that any blend's logits (S, R)."""
        inputs_SC = with_ones(vectors_SLE[:, -1])
        if not (self.blend and states):
            return inputs_SC
        texts, columns = [state.prose for state in states], [state.columns for state in states]
        return torch.cat([inputs_SC, self.blend.logits(vectors_SLE[:, :-1].flatten(1), texts, columns)], 1)

    def forward(self, vectors: Tensor, questions: Sequence[ApartQuestion]) -> Tensor:
        """Returns the questions' classifiers, end to end (P, C). `vectors` are those of all their texts."""
        triples = []
        start = 0
        for question in questions:
            triples += [(start, start + 1 + index, row) for index, row in enumerate(question.rows)]
            start += len(question.texts)
        instructions_P, options_P, rows_P = torch.tensor(triples, device=vectors.device).T
        return self.classify(vectors[instructions_P], vectors[options_P], rows_P)

    def classify(self, instructions_PE: Tensor, options_PE: Tensor, rows_P: Tensor) -> Tensor:
        # A product, since whatever a question adds to all its options alike cancels in the softmax.
        asked_PE = options_PE * instructions_PE * (self.map.in_features // 2) ** 0.5
        mapped_PC = self.map(torch.cat([options_PE, asked_PE], 1).to(self.map.weight.dtype)).float()
        learned_PC = TABLE_GAIN * self.table(rows_P).float() + MAP_GAIN * mapped_PC
        return OPINION_SCALE * F.pad(options_PE, (0, 1)) + learned_PC

    @torch.no_grad()
    def weaken_opinion(self, share: float) -> None:
        """Has the map, which must be at zero, take back all but that share of the opinion."""
        self.map.weight.diagonal()[:-1] = (share - 1) * OPINION_SCALE / MAP_GAIN

    @torch.no_grad()
    def apply_changes(self, changes: Sequence[tuple[ApartQuestion, Tensor, Tensor, LinearChange]]) -> None:
        """Changes trained questions, each given with its present classifier and the one to be scaled.

        A change is centred, which moves no answer and keeps its options level with ones that come later.
        """
        table = self.table.weight
        blended = []
        for question, before_KC, prior_KC, change in changes:
            rows, width = list(question.rows), before_KC.shape[1] - 1
            vectors_DK = F.pad(change.vectors_DK, (0, 0, max(0, width - len(change.vectors_DK)), 0))
            added_KC = torch.cat([vectors_DK[-width:].T, change.bias_K[:, None]], 1)
            added_KC += change.scale * prior_KC - before_KC
            added_KC -= added_KC.mean(0)
            added_KC[:, -1] += change.level
            table[rows] += (added_KC / TABLE_GAIN).to(table)
            blended.append((rows, change._replace(vectors_DK=vectors_DK[:-width])))
        table[NO_ROW] = 0
        self.blend = self.blend.with_changes(blended)
