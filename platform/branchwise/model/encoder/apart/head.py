"""The `apart` head: a question's vectors become a linear classifier of a state's vector.

A logit is the backbone's own opinion, the scaled cosine of the state and the option, plus two learned parts
that start at zero. One belongs to an option that training saw, under its own question. The other is a map of
the option and the instructions, which serves any question.

Shapes: P options, W windows, E model width, C = E + 1, whose last column is the bias.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from branchwise.model.encoder.apart.render import NO_ROW, ApartQuestion, WindowedText
from branchwise.model.encoder.layers import LayerStack
from branchwise.model.network import Head
from branchwise.model.tokenizer import Tokens

# The inverse of the temperature at which most sentence encoders were trained.
OPINION_SCALE = 20.0
# Vectors have unit length. With these gains the head learns at the rates that suit an adapter.
TABLE_GAIN = 20.0
MAP_GAIN = 2.0


def distinct_windows(texts: Sequence[WindowedText]) -> list[Tokens]:
    return sorted(dict.fromkeys(window for text in texts for window in text.windows), key=len)


def window_sums(stack: LayerStack, windows: Sequence[Tokens], pooling: str, device: torch.device) -> Tensor:
    """Returns (W, E): the sum of each window's token states, or its first state times its length."""
    pack = stack.pack(windows, device)
    if pooling == "cls":
        lengths_W = torch.tensor([len(window) for window in windows], device=device)
        return stack(pack, torch.from_numpy(pack.starts).to(device)).float() * lengths_W[:, None]
    states_TE = stack(pack).float()
    return states_TE.new_zeros(len(windows), states_TE.shape[1]).index_add(0, pack.owners_T, states_TE)


def text_vectors(texts: Sequence[WindowedText], windows: Sequence[Tokens], sums_WE: Tensor) -> Tensor:
    """Returns each text's unit vector, in which its windows are pooled together."""
    indices = {window: index for index, window in enumerate(windows)}
    if all(len(text.windows) == 1 for text in texts):
        rows = [indices[text.windows[0]] for text in texts]
        return F.normalize(sums_WE if rows == list(range(len(windows))) else sums_WE[rows])
    pairs = [(number, indices[window]) for number, text in enumerate(texts) for window in text.windows]
    owners_W, rows_W = torch.tensor(pairs, device=sums_WE.device).T
    return F.normalize(
        sums_WE.new_zeros(len(texts), sums_WE.shape[1]).index_add(0, owners_W, sums_WE[rows_W])
    )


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

    def keep_rows(self, rows: Sequence[int]) -> None:
        self.table = nn.Embedding.from_pretrained(self.table.weight.detach()[list(rows)], False, NO_ROW)

    def forward(self, vectors: Tensor, questions: Sequence[ApartQuestion]) -> Tensor:
        """Returns the questions' classifiers, end to end (P, C). `vectors` are those of all their texts."""
        index = []
        start = 0
        for question in questions:
            index += [(start, start + 1 + index, row) for index, row in enumerate(question.rows)]
            start += len(question.texts)
        instructions_P, options_P, rows_P = torch.tensor(index, device=vectors.device).T
        options_PE = vectors[options_P]
        # A product, since whatever a question adds to all its options alike cancels in the softmax.
        asked_PE = options_PE * vectors[instructions_P] * vectors.shape[1] ** 0.5
        mapped_PC = self.map(torch.cat([options_PE, asked_PE], 1).to(self.map.weight.dtype)).float()
        learned_PC = TABLE_GAIN * self.table(rows_P).float() + MAP_GAIN * mapped_PC
        return OPINION_SCALE * F.pad(options_PE, (0, 1)) + learned_PC

    @torch.no_grad()
    def weaken_opinion(self, share: float) -> None:
        """Has the map, which must be at zero, take back all but that share of the opinion."""
        self.map.weight.diagonal()[:-1] = (share - 1) * OPINION_SCALE / MAP_GAIN

    @torch.no_grad()
    def shift(self, question: ApartQuestion, change_KC: Tensor) -> None:
        """Adds to a trained question's classifier.

        The change is centred, which moves no answer and keeps its options level with ones that come later.
        """
        table = self.table.weight
        table[list(question.rows)] += ((change_KC - change_KC.mean(0)) / TABLE_GAIN).to(table)
        table[NO_ROW] = 0
