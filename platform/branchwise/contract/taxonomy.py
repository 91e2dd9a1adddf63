"""A Choice's options across versions: which were renamed or merged, and how an earlier menu is read."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from branchwise.contract.records import LabelledChoice, LabelledQuestion, Record, SourcedRecords
from branchwise.contract.requests import Choice, Question, content_json
from branchwise.contract.trained import MAX_QUESTIONS, TrainedQuestion, pair_options


class Translation(NamedTuple):
    """A caller's earlier menu, as the model is asked it."""

    question: Choice
    groups: dict[str, list[str]]
    """The caller's names for each of its options. The answer goes by the first."""


class Taxonomy:
    """A version's fixed Choices. It is false if none of them has changed."""

    def __init__(self, questions: Iterable[TrainedQuestion] | None = None) -> None:
        self.questions = [
            known
            for known in questions or ()
            if isinstance(known.question, Choice) and not (known.varies or known.superseded)
        ]
        self.changed = [known for known in self.questions if known.renamed]
        self._found: dict[tuple[bytes, str | None], TrainedQuestion | None] = {}

    def __bool__(self) -> bool:
        return bool(self.changed)

    def rename(self, question_id: str, option: str) -> str:
        """Returns the name that an option of that question has in this version."""
        known = next((known for known in self.changed if known.id == question_id), None)
        return known.rename([option])[0] if known else option

    def find(self, asked: Question, question_id: str | None = None) -> TrainedQuestion | None:
        """Returns the Choice that `asked` is, under any of the menus that it has had."""
        if not isinstance(asked, Choice):
            return None
        best = None
        best_rank = (False, 0, False, 0)
        for known in self.questions:
            is_worded_alike = known.is_worded_like(asked)
            if not (is_worded_alike or known.id == question_id):
                continue
            menu = known.question.outcomes
            covered = [name for name in known.rename(asked.outcomes) if name in menu]
            # A coarse question may cover a fine one's whole menu, which is still the fine one's.
            rank = (
                is_worded_alike,
                len(covered),
                known.id == question_id,
                len(pair_options(menu, asked.outcomes)),
            )
            if 2 * len(covered) >= min(len(menu), len(asked.outcomes)) and rank > best_rank:
                best, best_rank = known, rank
        return best

    def find_changed(self, asked: Question, question_id: str | None = None) -> TrainedQuestion | None:
        """Does as `find`, but only for a Choice that has changed."""
        if not self.changed:
            return None
        key = content_json(asked), question_id
        if key not in self._found:
            if len(self._found) >= MAX_QUESTIONS:
                self._found = {}
            self._found[key] = self.find(asked, question_id)
        known = self._found.get(key)
        return known if known and known.renamed else None

    def translate(self, asked: Question) -> Translation | None:
        """Returns the question in this version's names, or None if it has no earlier name in it."""
        known = self.find(asked) if self.changed else None
        if not (known and isinstance(asked, Choice) and isinstance(known.question, Choice)):
            return None
        current = known.question.criteria
        retired = [name for name in known.renamed if name not in current]
        pairs = pair_options([*current, *retired], asked.outcomes)
        if all(index < len(current) for index in pairs.values()):
            return None
        names = known.rename(asked.outcomes)
        groups: dict[str, list[str]] = {name: [] for name in names}
        # By the declaration's order, so that the caller's own order changes nothing.
        for position in sorted(range(len(names)), key=lambda position: pairs.get(position, -1)):
            groups[names[position]].append(asked.outcomes[position])
        if len(groups) == 1 < len(names):  # it asks for the very distinction that has gone
            return None
        criteria = {name: current[name] if name in current else asked.criteria[name] for name in groups}
        return Translation(Choice(type="choice", instructions=asked.instructions, criteria=criteria), groups)

    def modernise(self, asked: Question) -> Question:
        """Returns the question as this version is asked it."""
        translation = self.translate(asked)
        return translation.question if translation else asked

    def conform(self, record: Record) -> Record:
        """Returns the record with this version's menus and names. It is the same object if none changes."""
        questions: dict[str, LabelledQuestion] = {}
        for name, question in record.questions.items():
            known = self.find_changed(question, name)
            if known and isinstance(question, LabelledChoice):
                if conformed := conform_question(question, known):
                    questions[name] = conformed
            else:
                questions[name] = question
        is_same = all(questions.get(name) is question for name, question in record.questions.items())
        return record if is_same else record.model_copy(update={"questions": questions})

    def conform_all(self, records: SourcedRecords) -> SourcedRecords:
        conformed = ((place, self.conform(record)) for place, record in records)
        return [(place, record) for place, record in conformed if record.questions]


def conform_question(question: LabelledChoice, known: TrainedQuestion) -> LabelledChoice | None:
    """Returns the question with the menu of `known`, or None if what it says cannot be put in those names."""
    assert isinstance(known.question, Choice)
    criteria = known.question.criteria
    if list(question.criteria.items()) == list(criteria.items()):
        return question
    names = dict(zip(question.outcomes, known.rename(question.outcomes), strict=True))
    answer: dict[str, Any] = {}
    used = []
    if question.label is not None:
        answer["label"] = names[question.label]
        used.append(answer["label"])
    if question.target:
        target: dict[str, float] = defaultdict(float)
        for name, mass in question.target.items():
            if mass:
                target[names[name]] += mass
        answer["target"] = dict(target)
        used += target
    if feedback := question.feedback:
        action = names[str(feedback.action)]
        # That one part of a merged option was wrong says nothing of the whole.
        if feedback.outcome < 1 and list(names.values()).count(action) > 1:
            if not question.is_labelled:
                return None
            answer["feedback"] = None
        else:
            answer["feedback"] = feedback.model_copy(update={"action": action})
            used.append(action)
    # An option that was removed stays wherever it is the answer.
    criteria = criteria | {name: question.criteria[name] for name in used if name not in criteria}
    instructions = question.instructions if known.is_worded_like(question) else known.question.instructions
    return question.model_copy(update={"instructions": instructions, "criteria": criteria, **answer})
