"""Making the log's entry for an answered request, redacted."""

import math
import time
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import NamedTuple

from branchwise.contract.answers import Wire, get_probabilities
from branchwise.contract.costs import ActionPolicy
from branchwise.contract.hashing import content_hash
from branchwise.contract.redaction import Redactor
from branchwise.contract.requests import Question, Request, content_json
from branchwise.contract.trained import get_menu
from branchwise.formats.decision_log import Decision, LoggedAnswer, dump_line
from branchwise.formats.masking import LogRedactor, mask_if_matched, masked
from branchwise.loading.resolve import ResolvedModel
from branchwise.model.rendering import Askable
from branchwise_serve.ingress.exploration import get_action
from branchwise_serve.ingress.takeover import TaughtAnswer
from branchwise_serve.messages import list_warnings

MAX_CACHED_QUESTIONS = 512
MAX_CACHED_BYTES = 32_768


class OutOfTime(Exception):
    """Redacting has passed the caller's `CPU_DEADLINE`."""


CPU_DEADLINE = ContextVar("CPU_DEADLINE", default=math.inf)
"""By `time.thread_time`."""


class _TimedRedactor(LogRedactor):
    def text(self, text: str) -> str:
        text = super().text(text)
        if time.thread_time() > CPU_DEADLINE.get():
            raise OutOfTime
        return text


class _Prepared(NamedTuple):
    """What an entry holds of a question, whatever the answer."""

    id: str
    redacted: Question
    content_hash: str
    masked_options: dict[str, str]
    renamed: dict[str, str]
    """Each outcome's name once redacted."""
    policy: ActionPolicy | None

    def infer_renamed_answer(self, action: str) -> str | None:
        if action in self.renamed:
            return self.renamed[action]
        answer = self.policy.infer_answer(action) if self.policy else None
        return None if answer is None else self.renamed[answer]


def _redact(question: Question, redactor: Redactor) -> Question:
    request = Request.model_construct(state="", questions={"": question.model_copy(deep=True)})
    redactor.apply(request)
    return request.questions[""]


class LogLineMaker:
    """Makes one version's entries. Callers repeat their questions, so the work on each is cached."""

    def __init__(self, model: ResolvedModel, patterns: Iterable[tuple[str, str]]) -> None:
        self._model = model
        self._redactor = _TimedRedactor(patterns)
        self._cache: dict[tuple[str, bytes], _Prepared] = {}

    def make_line(
        self, request_id: str, request: Askable, response: Wire, propensities: Mapping[str, dict[str, float]]
    ) -> bytes:
        answers = {}
        for name, question in request.questions.items():
            prepared = self._prepare_once(name, question)
            answers[prepared.id] = self._make_answer(
                prepared, response["answers"][name], propensities.get(name)
            )
        decision = Decision(
            request_id=request_id,
            time=datetime.now(UTC),
            model=self._model.uri,
            # Its successor must train on what it will read.
            state=self._redactor.content(self._model.manifest.spec.unwrap(request.state)),
            warnings=list_warnings(response),
            answers=answers,
        )
        return dump_line(decision)

    def _prepare_once(self, name: str, question: Question) -> _Prepared:
        content = content_json(question)
        prepared = self._cache.get((name, content))
        if prepared is None:
            prepared = self._prepare(name, question)
            if len(self._cache) >= MAX_CACHED_QUESTIONS:
                self._cache.clear()
            if len(name) + len(content) <= MAX_CACHED_BYTES:
                self._cache[name, content] = prepared
        return prepared

    def _prepare(self, name: str, asked: Question) -> _Prepared:
        known = self._model.questions
        redacted = _redact(asked, self._redactor)
        options = zip(get_menu(asked), get_menu(redacted), redacted.outcomes, strict=True)
        renamed = dict(zip(asked.outcomes, redacted.outcomes, strict=True))
        translation = known.taxonomy.translate(asked)
        if translation:  # the costs name the model's own options
            renamed |= {option: renamed[names[0]] for option, names in translation.groups.items()}
        return _Prepared(
            # The version's own ids are not callers' text, and its successor should keep them.
            id=name if name in known.by_id else mask_if_matched(name, self._redactor),
            redacted=redacted,
            content_hash=content_hash(asked),
            masked_options={masked(old): outcome for old, new, outcome in options if old != new},
            renamed=renamed,
            policy=known.standing(translation.question if translation else asked).policy,
        )

    def _make_answer(
        self, question: _Prepared, answer: Wire, propensities: dict[str, float] | None
    ) -> LoggedAnswer:
        action = get_action(answer)
        renamed = question.renamed
        answered_by = None
        if escalation := self._model.manifest.escalation:
            answered_by = escalation.to if "x_escalated" in answer else self._model.uri
        return LoggedAnswer(
            answered_by=answered_by,
            teaching=answer.teaching if isinstance(answer, TaughtAnswer) else None,
            warnings=list_warnings(answer),
            question=question.redacted,
            content_hash=question.content_hash,
            probabilities=list(get_probabilities(answer).values()),
            action=renamed.get(action, action),
            acted_on=question.infer_renamed_answer(action),
            propensities={renamed.get(one, one): p for one, p in (propensities or {action: 1.0}).items()},
            masked_options=question.masked_options,
        )
