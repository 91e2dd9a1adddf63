"""A model with its engine and the larger model that it escalates to, answering in this process."""

import gc
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from branchwise.contract.answers import Response, Wire
from branchwise.decision.batch import Decisions, write_responses
from branchwise.decision.decide import decide, read_words
from branchwise.decision.explain import SpanSearch
from branchwise.decision.questions import PreparedQuestions
from branchwise.decision.tiers import Referral, refer
from branchwise.errors import BranchwiseError, ChangedFolderError, InputError, first_line
from branchwise.loading.resolve import ResolvedModel
from branchwise.model import forks
from branchwise.model.engine import Engine
from branchwise.model.rendering import Binding, Rendered
from branchwise.model.spec import EngineSettings
from branchwise.remote.address import Endpoint

logger = logging.getLogger(__name__)

Prepared = tuple[Any, PreparedQuestions, Rendered | None]
"""A request that is within the limits: its state as the model reads it, its questions, and any tokens yet."""


@contextmanager
def collector_paused() -> Iterator[None]:
    """A batch makes no cycles, and a large one would set off many collections of the whole heap.

    It holds for every thread, so it must not span the engine's passes or a caller's generator.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Group(NamedTuple):
    """The requests that ask the same questions, with their decisions."""

    rows: Sequence[int]
    questions: PreparedQuestions
    decisions: Decisions
    tokens: Sequence[int]
    """What the backbone read of each, which is nothing where the words answered it all."""


def _settle_remotely(endpoint: Endpoint, referrals: Sequence[Referral]) -> None:
    from branchwise.remote.asking import ask

    for referral, reply in zip(
        referrals, ask(endpoint, [each.make_request() for each in referrals]), strict=True
    ):
        if isinstance(reply, Response):
            referral.settle_remotely(reply)
        else:
            referral.fall_back(f"{reply.cause}.")


class LoadedModel:
    """A model's engine, with that of the larger model that it escalates to."""

    def __init__(self, model: ResolvedModel, settings: EngineSettings, engine: Engine | None = None) -> None:
        self.model = model
        self.engine = engine or model.engine(settings)
        model.questions.prepare_own()
        self._one_at_a_time = forks.new_lock()
        self._bindings: WeakKeyDictionary[PreparedQuestions, Binding] = WeakKeyDictionary()
        self._larger: LoadedModel | None = None
        self.fault: str | None = None
        """Why the larger model could not be loaded."""
        try:
            if larger := model.larger():
                self._larger = LoadedModel(larger, settings)
        except ChangedFolderError:
            raise
        except BranchwiseError as error:
            self.fault = str(error)
            logger.warning("Warning: what it would escalate gets the action review. %s", error)

    def bind(self, questions: PreparedQuestions) -> Binding:
        binding = self._bindings.get(questions)
        if binding is None:
            binding = Binding(self.engine.renderer, questions.redacted, bool(self.model.manifest.words))
            self._bindings[questions] = binding
        return binding

    def prepare(self, state: Any, questions: PreparedQuestions) -> Prepared:
        state = self.model.read_state(state)
        return state, questions, self.bind(questions).check(state)

    def respond(self, prepared: Sequence[Prepared]) -> list[Wire]:
        responses: dict[int, Wire] = {}
        for rows, questions, decisions, tokens in self.decide(prepared):
            with collector_paused():
                responses.update(zip(rows, write_responses(questions, decisions, tokens), strict=True))
        return [responses[row] for row in range(len(prepared))]

    def explain(self, state: Any, questions: PreparedQuestions, response: Wire) -> Wire:
        """Returns the response to the caller's own state, with each answer's explanation."""
        search = SpanSearch(state, response, self.model.manifest)
        asked = questions.as_asked.by_id
        while batches := search.list_batches():
            for batch in batches:
                tier = self._larger if batch.is_escalated else self
                assert tier
                known = tier.model.questions.prepare({name: asked[name] for name in batch.question_ids})
                states = map(self.model.read_state, batch.states) if batch.is_escalated else batch.states
                prepared = [tier.prepare(state, known) for state in states]
                (group,) = tier._decide_alone(prepared, [range(len(prepared))])
                search.note(batch, write_responses(known, group.decisions, group.tokens))
        return search.add_to(response)

    def decide(self, prepared: Sequence[Prepared]) -> list[Group]:
        """Has each question answered by the first tier that can."""
        alike = defaultdict(list)
        for row, (_, questions, _) in enumerate(prepared):
            alike[questions].append(row)
        groups = self._decide_alone(prepared, alike.values())

        def list_referrals() -> list[Referral]:
            return [
                referral
                for rows, questions, decisions, _ in groups
                if decisions.reasons_NQ is not None
                for referral in refer(questions, decisions, [prepared[row][0] for row in rows])
            ]

        if self._larger:
            self._larger._settle(list_referrals())
        if endpoint := self.model.endpoint:
            _settle_remotely(endpoint, [part for referral in list_referrals() for part in referral.split()])
        for referral in list_referrals() if self.fault else ():
            referral.fall_back("It could not be loaded.")
        return groups

    def _decide_alone(self, prepared: Sequence[Prepared], alike: Iterable[Sequence[int]]) -> list[Group]:
        tier = self.model.tier
        read = []
        going_on: list[Any] = []
        rendered: list[Rendered] = []
        for rows in alike:
            questions = prepared[rows[0]][1]
            states = [prepared[row][0] for row in rows]
            first = read_words(tier, questions, states)
            left = first.left if first else range(len(rows))
            read.append((rows, questions, states, first, left, len(rendered)))
            going_on += [states[number] for number in left]
            rendered += self._render(questions, [prepared[rows[number]] for number in left]) if left else []
        if rendered:
            with self._one_at_a_time:
                scores = self.engine.add_vectors(self.engine.logits(rendered), going_on)
        groups = []
        for rows, questions, states, first, left, start in read:
            own = scores.select(range(start, start + len(left))) if left else None
            logits, vectors = (own.logits, own.vectors) if own else (None, None)
            tokens = [0] * len(rows)
            for place, number in enumerate(left, start):
                tokens[number] = rendered[place].usage_tokens
            decisions = decide(tier, questions, logits, states, vectors, first)
            groups.append(Group(rows, questions, decisions, tokens))
        return groups

    def _render(self, questions: PreparedQuestions, prepared: Sequence[Prepared]) -> list[Rendered]:
        fresh = iter(self.bind(questions).render([state for state, _, own in prepared if own is None]))
        return [next(fresh) if own is None else own for _, _, own in prepared]

    def _settle(self, referrals: Sequence[Referral]) -> None:
        """Answers an earlier tier. Only a request that fails falls back: halving finds it in few passes."""
        prepared: list[Prepared] = []
        alike = []
        try:
            for referral in referrals:
                questions = self.model.questions.prepare(referral.questions.by_id)
                alike.append(range(len(prepared), len(prepared) + len(referral.states)))
                prepared += [self.prepare(state, questions) for state in referral.states]
            groups = self._decide_alone(prepared, alike)
        except (BranchwiseError, MemoryError, RuntimeError) as error:
            if sum(len(referral.rows) for referral in referrals) == 1:
                if not isinstance(error, InputError):
                    logger.warning("Warning: %s failed to answer. %s", self.model.uri, first_line(error))
                cause = str(error) if isinstance(error, InputError) else "It failed on this request."
                referrals[0].fall_back(cause)
                return
        else:
            for referral, group in zip(referrals, groups, strict=True):
                referral.settle(group.decisions)
            return
        # Outside the handler, whose traceback would hold on to the failed pass's memory.
        parts = referrals if len(referrals) > 1 else referrals[0].halve()
        self._settle(parts[: len(parts) // 2])
        self._settle(parts[len(parts) // 2 :])
