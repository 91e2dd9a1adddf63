"""The members of a blend: regressions that each read one kind of feature, with their out-of-fold logits.

Shapes: N rows, K outcomes, F folds, D inputs, whose last is the bias.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from branchwise.model.linear import LinearChange, ReadStates
from branchwise.model.words import FeatureGroup, hash_states
from branchwise.quality.inputs import DenseInputs, SparseInputs, as_matrix
from branchwise.quality.regression import ITERATIONS, USUAL_PENALTY, Folds, solve_at_best_penalty
from branchwise.quality.solver import Problem, Solution

# On average, in characters. Longer texts have too many runs to hold.
MAX_LENGTH_FOR_RUNS = 4000
MIN_LENGTH_OF_LONG = 200
# Short texts among more answers than this gain nothing from keywords, which are then slow to find.
MAX_OUTCOMES_FOR_KEYWORDS = 12
MAX_FEATURES = 2**18
# So few rows seldom prove a keyword, and runs of characters drown the word or the emoji that decides.
MAX_FEW_ROWS = 300
# In standard errors. Among 100,000 words, chance alone takes hardly one this far.
MIN_KEYWORD_EVIDENCE = 4.5
# Few rows and two answers give chance fewer tries.
MIN_KEYWORD_EVIDENCE_OF_FEW = 3.5
KEYWORD_ROUNDS = 10
KEYWORD_PENALTY = 0.1
NEIGHBOURS = 10
_STATES_AT_A_TIME = 512

Start = Literal["new", "tuned", "continued"]
"""What the model was before the fit: untrained, tuned on these rows, or trained on others."""


class BlendMember(NamedTuple):
    """Each fold's logits, and the last fold's as a change to the model."""

    name: str
    logits_NFK: Tensor
    change: LinearChange


class HashedStates:
    """States' vectors and hashed features, which all the questions about them share."""

    def __init__(self, states: ReadStates, width: int, max_features: int) -> None:
        """`width` is that of one layer's vector."""
        self.vectors_ND = states.vectors_ND
        self.width = width
        self.max_features = min(max_features, MAX_FEATURES)
        self._states = states
        self.lengths = np.array(list(map(len, states.texts)))
        self._matrices: dict[FeatureGroup, sparse.csr_array] = {}

    def get_matrix(self, group: FeatureGroup) -> sparse.csr_array:
        if group not in self._matrices:
            _, texts, columns = self._states
            parts = [
                slice(start, start + _STATES_AT_A_TIME) for start in range(0, len(texts), _STATES_AT_A_TIME)
            ]
            matrices = [
                as_matrix(hash_states(texts[part], columns[part], [group]).values(), len(texts[part]))
                for part in parts
            ]
            self._matrices[group] = sparse.vstack(matrices, format="csr")
        return self._matrices[group]


@dataclass(frozen=True)
class Rows:
    """Some of the states, as each member's inputs."""

    states: HashedStates
    indices: np.ndarray
    is_training_N: Tensor

    @cached_property
    def last_vectors(self) -> Tensor:
        return self.states.vectors_ND[self.indices, -self.states.width :]

    @cached_property
    def last_layer(self) -> DenseInputs:
        return DenseInputs(self.last_vectors, self.is_training_N)

    @cached_property
    def layers(self) -> DenseInputs:
        return DenseInputs(self.states.vectors_ND[self.indices], self.is_training_N)

    @cached_property
    def mean_length(self) -> float:
        return float(self.states.lengths[self.indices].mean())

    @property
    def are_long(self) -> bool:
        return self.mean_length >= MIN_LENGTH_OF_LONG

    @property
    def are_few(self) -> bool:
        return len(self.indices) <= MAX_FEW_ROWS

    def _select(self, group: FeatureGroup) -> sparse.csr_array:
        return self.states.get_matrix(group)[self.indices]

    @cached_property
    def words(self) -> SparseInputs:
        matrix = self._select(FeatureGroup.WORDS)
        if self.mean_length <= MAX_LENGTH_FOR_RUNS:
            matrix += self._select(FeatureGroup.RUNS)
        # Most of a long text's features are in no other row, and would serve only to memorise it.
        return SparseInputs.normalised(
            matrix,
            self.is_training_N.numpy(),
            self.states.max_features,
            by_rarity=True,
            min_rows=1 + self.are_long,
        )

    @cached_property
    def whole_words(self) -> SparseInputs:
        matrix = self._select(FeatureGroup.PRESENCE)
        return SparseInputs.normalised(
            matrix, self.is_training_N.numpy(), self.states.max_features, by_rarity=False
        )

    @cached_property
    def presence(self) -> SparseInputs:
        matrix = self._select(FeatureGroup.PRESENCE)
        matrix, hashes, _ = SparseInputs.commonest(
            matrix, self.is_training_N.numpy(), self.states.max_features, 2
        )
        return SparseInputs(matrix, hashes, np.ones(len(hashes)))

    @cached_property
    def columns(self) -> SparseInputs:
        matrix = self._select(FeatureGroup.COLUMNS)
        return SparseInputs.normalised(
            matrix, self.is_training_N.numpy(), self.states.max_features, by_rarity=False
        )

    @cached_property
    def neighbours(self) -> Tensor:
        """Each row's nearest, itself among them."""
        vectors = self.last_vectors
        count = min(NEIGHBOURS, len(vectors))
        return torch.cat(
            [(part @ vectors.T).topk(count).indices for part in vectors.split(_STATES_AT_A_TIME)]
        )


@dataclass(frozen=True)
class MemberFit:
    """Fits members to one question. With a `basis`, a Score's logits lie on a line through its levels."""

    rows: Rows
    folds: Folds
    prior_NK: Tensor
    """The model's own logits. The last layer's member is pulled towards them, and so is every member of a
    continued model. One that was tuned on these rows would leave the others nothing to learn."""
    start: Start
    basis: Tensor | None = None

    def _pose(self, inputs: DenseInputs | SparseInputs, has_prior: bool = False) -> Problem:
        offsets_NK = self.prior_NK if has_prior or self.start == "continued" else None
        return Problem(inputs, self.folds.targets, self.folds.training_NF, offsets_NK, self.basis)

    def fit_member(
        self, name: str, inputs: DenseInputs | SparseInputs, has_prior: bool = False
    ) -> BlendMember:
        solution, _ = solve_at_best_penalty(self._pose(inputs, has_prior), self.folds)
        return self._as_member(name, inputs, solution, has_prior)

    def _as_member(
        self, name: str, inputs: DenseInputs | SparseInputs, solution: Solution, has_prior: bool = False
    ) -> BlendMember:
        change = inputs.as_change(solution.weights_DFK[:, -1], float(has_prior or self.start == "continued"))
        return BlendMember(name, solution.logits_NFK, change)

    def fit_last_layer(self, iterations: int = 0) -> tuple[BlendMember, float]:
        """Returns it with its penalty. `iterations` take it further towards the optimum."""
        problem = self._pose(self.rows.last_layer, has_prior=True)
        solution, penalty = solve_at_best_penalty(problem, self.folds)
        solution = problem.solve(penalty, iterations, solution)
        return self._as_member("last layer", self.rows.last_layer, solution, has_prior=True), penalty

    def fit_others(self) -> Iterator[BlendMember]:
        """Fits the members that the states have features for."""
        rows = self.rows
        if rows.mean_length:
            if rows.states.vectors_ND.shape[1] > rows.states.width:
                yield self.fit_member("layers", rows.layers, self.start == "new")
            # Its penalty hardly matters, since the blend scales it.
            yield self._as_member(
                "words", rows.words, self._pose(rows.words).solve(USUAL_PENALTY, ITERATIONS)
            )
            if rows.are_long or self.prior_NK.shape[1] <= MAX_OUTCOMES_FOR_KEYWORDS:
                yield self._fit_keywords()
            if rows.are_few and not rows.are_long:
                yield self.fit_member("whole words", rows.whole_words)
        if rows.columns.width > 1:
            yield self.fit_member("columns", rows.columns)

    def _fit_keywords(self) -> BlendMember:
        """Adds, round by round, the words that most clearly speak for an answer that the fit so far misses.

        No other word has a weight, so any amount of other text leaves its answer as it is.
        """
        inputs, training_NF = self.rows.presence, self.folds.training_NF
        everywhere = self._pose(inputs)
        counts_DF = inputs.multiply_transposed(training_NF)
        totals_F = training_NF.sum(0).clamp(min=1e-6)
        spreads_DF1 = (counts_DF * (1 - counts_DF / totals_F)).clamp(min=0)[..., None]
        chosen_DFK = torch.zeros(*counts_DF.shape, self.prior_NK.shape[1], dtype=torch.bool)
        chosen_DFK[-1] = True
        has_few_tries = self.rows.are_few and self.prior_NK.shape[1] == 2
        min_evidence = MIN_KEYWORD_EVIDENCE_OF_FEW if has_few_tries else MIN_KEYWORD_EVIDENCE
        for _ in range(KEYWORD_ROUNDS):
            kept = chosen_DFK.flatten(1).any(1).nonzero()[:, 0]
            few = inputs.keep(kept[:-1].tolist())
            mask_DFK = chosen_DFK[kept] if self.basis is None else chosen_DFK[kept].any(2, keepdim=True)
            solution = replace(everywhere, inputs=few, mask_DFK=mask_DFK).solve(KEYWORD_PENALTY, ITERATIONS)
            log_p_NFK = solution.logits_NFK.log_softmax(2)
            squares = self.folds.targets.gradients(log_p_NFK).square() * training_NF[..., None]
            variances_FK = squares.sum(0) / totals_F[:, None]
            evidence_DFK = -everywhere.data_gradient(log_p_NFK) / (spreads_DF1 * variances_FK + 0.25).sqrt()
            evidence_DFK[chosen_DFK] = 0
            # The strongest first, since it may explain the words that merely go with it.
            new_DFK = evidence_DFK > (0.7 * evidence_DFK.amax(0)).clamp(min=min_evidence)
            if not new_DFK.any():
                break
            chosen_DFK |= new_DFK
        return self._as_member("keywords", few, solution)
