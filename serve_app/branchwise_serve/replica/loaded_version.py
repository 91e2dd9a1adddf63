"""What a replica does with a request before its pass and after it."""

from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from branchwise.contract.requests import QuestionsDocument
from branchwise.decision.decide import FirstAnswers, decide, read_words
from branchwise.decision.questions import PreparedQuestions
from branchwise.errors import TokenLimitError
from branchwise.loading.resolve import ResolvedModel
from branchwise.model.engine import Engine
from branchwise.model.rendering import Batch, Binding, Rendered, require_within
from branchwise.model.scores import Scores
from branchwise_serve.responses import Written, write_shares

# So that a batch past the limit is refused before much more of it is tokenised.
STATES_AT_A_TIME = 32


class Prepared(NamedTuple):
    """A request that is within the limits."""

    questions: PreparedQuestions
    states: list[Any]
    """As the model reads them."""
    first: FirstAnswers | None
    """The words' answers, if they were read to spare the engine."""
    going_on: list[Any]
    rendered: list[Rendered]
    """These two are of the states for the engine."""


class LoadedVersion:
    """A version, with the engine that runs it."""

    def __init__(self, model: ResolvedModel, engine: Engine) -> None:
        self.model = model
        self.engine = engine
        self._bindings: WeakKeyDictionary[PreparedQuestions, Binding] = WeakKeyDictionary()

    def _bind(self, questions: PreparedQuestions) -> Binding:
        binding = self._bindings.get(questions)
        if binding is None:
            binding = self._bindings[questions] = Binding(self.engine.renderer, questions.redacted, True)
        return binding

    def measure_capacity(self, request: QuestionsDocument) -> int:
        binding = self._bind(self.model.questions.prepare_request(request))
        binding.check("")
        return binding.capacity

    def prepare(
        self,
        request: QuestionsDocument,
        states: Sequence[Any],
        positions: Sequence[int] | None = None,
        may_be_easy: bool = False,
    ) -> Prepared:
        """`positions` are the states' in the caller's batch."""
        states = list(map(self.model.read_state, states))
        questions = self.model.questions.prepare_request(request)
        binding = self._bind(questions)
        rendered = binding.render(states) if len(states) == 1 and not positions else None
        rendered = rendered or self._render_batch(binding, states, positions or range(len(states)))
        first = read_words(self.model.tier, questions, states) if may_be_easy else None
        rows = first.left if first else range(len(states))
        return Prepared(questions, states, first, [states[r] for r in rows], [rendered[r] for r in rows])

    def _render_batch(self, binding: Binding, states: list[Any], positions: Sequence[int]) -> list[Rendered]:
        """Holds each state to a request's limits, and all together to the most that one may compute."""
        limit = self.model.manifest.spec.limits.forest_tokens
        rendered: list[Rendered] = []
        batch = Batch()
        for start in range(0, len(states), STATES_AT_A_TIME):
            chunk = states[start : start + STATES_AT_A_TIME]
            try:
                rendered += binding.render(chunk)
            except TokenLimitError:
                for position, state in zip(positions[start:], chunk, strict=False):
                    try:
                        binding.render([state])
                    except TokenLimitError as error:
                        raise TokenLimitError(f"states[{position}]: {error}") from None
                raise
            for one in rendered[start:]:
                batch.add(one)
            require_within(batch.tokens, limit, "the batch", "Split it.")
        return rendered

    def respond(
        self, requests: Sequence[tuple[Prepared, Scores | None]], is_escalated: bool = False
    ) -> list[Written]:
        """Decides requests that ask the same questions. One that has `first` must come alone."""
        questions, _, first, _, _ = requests[0][0]
        states = [state for prepared, _ in requests for state in prepared.states]
        usage = [rendered.usage_tokens for prepared, _ in requests for rendered in prepared.rendered]
        scores = Scores.join(part for _, part in requests if part)
        if not first and (first := read_words(self.model.tier, questions, states)):
            usage = [usage[row] for row in first.left]
            scores = scores.select(first.left) if first.left else scores
        tokens = [0] * len(states)
        for row, count in zip(first.left if first else range(len(states)), usage, strict=True):
            tokens[row] = count
        decisions = decide(self.model.tier, questions, scores.logits, states, scores.vectors, first)
        counts = [len(prepared.states) for prepared, _ in requests]
        return write_shares(questions, decisions, tokens, counts, is_escalated)
