"""An answered request as the ingress notes it, and as the redacted entry that it becomes later."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime

from branchwise.contract.answers import Answer, Response, probabilities_of
from branchwise.contract.costs import content_hash
from branchwise.contract.likeness import menu_of
from branchwise.contract.redaction import Redactor
from branchwise.contract.requests import Question, Request
from branchwise.decisions.entries import Decision, LoggedAnswer, masked
from branchwise.locate import Located
from branchwise_serve.exploration import action_of


def _masked_options(asked: Question, redacted: Question) -> dict[str, str]:
    options = zip(menu_of(asked), menu_of(redacted), redacted.outcomes, strict=True)
    return {masked(old): outcome for old, new, outcome in options if old != new}


@dataclass(frozen=True)
class Noted:
    """All that the request's own task does is to note these."""

    request_id: str
    time: datetime
    model: Located
    request: str
    response: str
    propensities: Mapping[str, dict[str, float]]

    @property
    def size(self) -> int:
        return len(self.request) + len(self.response)

    def as_decision(self, redactor: Redactor) -> Decision:
        asked, redacted = Request.model_validate_json(self.request), Request.model_validate_json(self.request)
        redactor.apply(redacted)
        response = Response.model_validate_json(self.response)
        return Decision(
            request_id=self.request_id,
            time=self.time,
            model=self.model.uri,
            state=redacted.state,
            warnings=[warning.type for warning in response.x_warnings],
            answers={
                name: self._logged(name, question, redacted.questions[name], response.answers[name])
                for name, question in asked.questions.items()
            },
        )

    def _logged(self, name: str, asked: Question, redacted: Question, answer: Answer) -> LoggedAnswer:
        chances, action = probabilities_of(answer), action_of(answer)
        renamed = dict(zip(chances, redacted.outcomes, strict=True))
        propensities = self.propensities.get(name, {action: 1.0})
        policy = self.model.questions.standing(asked).policy
        acted_on = action if action in chances else policy.answer_behind(action) if policy else None
        return LoggedAnswer(
            question=redacted,
            content_hash=content_hash(asked),
            probabilities=list(chances.values()),
            action=renamed.get(action, action),
            acted_on=None if acted_on is None else renamed[acted_on],
            propensities={renamed.get(own, own): chance for own, chance in propensities.items()},
            masked_options=_masked_options(asked, redacted),
        )
