"""Which of a log's answers may stand in for a label, where no outcome gives one."""

from collections import defaultdict
from collections.abc import Collection

from branchwise.artifacts.ref import ChatRef, HubRef, parse_ref
from branchwise.contract.guesses import find_guess_warnings
from branchwise.contract.json import as_text
from branchwise.contract.trained import loosely, nearest
from branchwise.decision.questions import KnownQuestions
from branchwise.errors import BranchwiseError
from branchwise.formats.decision_log import Decision, LoggedAnswer
from branchwise.formats.manifest import Manifest
from branchwise_pipelines.decision_log.outcomes import Case

# A student stops escalating a question once it has trained on it, however little.
MIN_STATES = 50

DISPUTED = "their outcomes cannot be used, and may say that they were wrong"
SMALL_MODELS = "they are the small model's own, in a version that escalates"
TOO_RARE = f"their question is new, and has fewer than {MIN_STATES} states to learn from"


def _fetch_manifest(model: str) -> Manifest | None:
    from branchwise.loading.resolve import fetch_model  # it is slow to import, and most logs need none

    try:
        return fetch_model(model).manifest
    except BranchwiseError:
        return None


class AnswerScreen:
    """Observes every answer of a log, and can then judge each of them on any node."""

    def __init__(self, asked_elsewhere: Collection[str], start_from: str | None) -> None:
        """`asked_elsewhere` are the instructions, loosely, of the questions in the recipe's other sources."""
        self._asked_elsewhere = asked_elsewhere
        parent = _fetch_manifest(start_from) if start_from else None
        self._inherited = (parent.spec.questions if parent else None) or []
        self._versions: dict[str, tuple[Manifest, KnownQuestions] | None] = {}
        self.is_new: dict[str, bool] = {}
        """By content hash, whether no other source asks the question, and `start_from` never learned it."""
        self._escalated: set[str] = set()
        self._states: dict[str, set[int]] = defaultdict(set)

    def observe(self, case: Case, name: str) -> str | None:
        """Notes what the answer tells of its question, and returns `find_omission`."""
        answer = case.decision.answers[name]
        key = answer.content_hash
        if key not in self.is_new:
            match = nearest(self._inherited, answer.question)
            is_asked = loosely(answer.question.instructions) in self._asked_elsewhere
            self.is_new[key] = not (is_asked or (match and match.is_same_question))
        if answer.answered_by not in (None, case.decision.model):
            self._escalated.add(key)
        reason = None if name in case.known else self.find_omission(case, name)
        if not reason and self.is_new[key] and len(self._states[key]) < MIN_STATES:
            self._states[key].add(hash(as_text(case.decision.state)))
        return reason

    def is_too_rare(self, content_hash: str) -> bool:
        is_watched = content_hash in self._escalated and self.is_new[content_hash]
        return is_watched and len(self._states[content_hash]) < MIN_STATES

    def find_omission(self, case: Case, name: str) -> str | None:
        decision = case.decision
        answer = decision.answers[name]
        if name in case.disputed:
            return DISPUTED
        if answer.answered_by == decision.model:
            return SMALL_MODELS
        model = answer.answered_by or decision.model
        warnings = answer.warnings
        if warnings is None:
            warnings = self._recover_warnings(model, decision, answer)
        if warnings is None:
            return f"they may be guesses, and only {model} as it was then could tell, which is not here"
        guesses = find_guess_warnings(
            warnings, decision.warnings, is_escalated=bool(answer.answered_by), top=answer.top
        )
        return f"they were warned of as guesses ({', '.join(guesses)})" if guesses else None

    def _recover_warnings(self, model: str, decision: Decision, answer: LoggedAnswer) -> list[str] | None:
        """Returns the warnings that the model gave, for an entry that lacks them. None if it is gone."""
        if isinstance(parse_ref(model), ChatRef | HubRef):  # they take any question, and are large to fetch
            return []
        if model not in self._versions:
            manifest = _fetch_manifest(model)
            self._versions[model] = (manifest, KnownQuestions(manifest)) if manifest else None
        version = self._versions[model]
        if not version or version[0].created > decision.time:  # another model has taken its name
            return None
        return [warning.type for warning in version[1].standing(answer.question).warnings]
