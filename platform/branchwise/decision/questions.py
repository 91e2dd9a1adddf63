"""What a model knows of a question: whether it trained on it, and what its mistakes cost."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from branchwise.contract.answers import QuestionWarning
from branchwise.contract.costs import ActionPolicy
from branchwise.contract.hashing import content_hash, content_key
from branchwise.contract.redaction import Redactor
from branchwise.contract.remembering import MAX_BYTES, MAX_QUESTIONS, recall_question
from branchwise.contract.requests import Question, QuestionsDocument, content_json
from branchwise.contract.taxonomy import Taxonomy, Translation
from branchwise.contract.trained import Match, get_wording, menu_likeness
from branchwise.decision.layout import InWords, QuestionLayout, Standing
from branchwise.errors import InputError, join_first, suggest
from branchwise.formats.manifest import Manifest

MAX_REMEMBERED_SETS = 256
MAX_SET_BYTES = 40_000
# Each is compared with every other, which for a thousand would hold up a load that may never ask them.
MAX_PREPARED_AT_LOAD = 100
_MAX_NAMED = 5

Contents = tuple[tuple[str, bytes], ...]
"""Each question's id and `content_json`."""


class PreparedQuestions:
    """The questions of a request. What takes time waits for its first use, so that a refusal is quick."""

    def __init__(self, known: "KnownQuestions", contents: Contents, translates: bool = True) -> None:
        self._known = known
        self._contents = contents
        # Copies, since a caller may change its own.
        self.by_id = {name: recall_question(content) for name, content in contents}
        self.translations: dict[str, Translation] = {}
        """The questions with an earlier menu. They are decided in the model's names, which `by_id` has."""
        for name, question in self.by_id.items() if translates and known.taxonomy else ():
            if translation := known.taxonomy.translate(question):
                self.translations[name] = translation
                self.by_id[name] = translation.question
        self.num_bytes = sum(len(name) + len(content) for name, content in contents)

    @cached_property
    def standings(self) -> list[Standing]:
        return [
            self._judge_translated(self.translations[name])
            if name in self.translations
            else self._known.standing(self.by_id[name], content)
            for name, content in self._contents
        ]

    def _judge_translated(self, translation: Translation) -> Standing:
        standing = self._known.standing(translation.question)
        messages = (
            f"{_named(names)} are one option, {option[:60]!r}, whose probability goes to the first."
            for option, names in translation.groups.items()
            if len(names) > 1
        )
        merged = [QuestionWarning(type="merged_option", message=message) for message in messages]
        return standing._replace(warnings=[*standing.warnings, *merged])

    @property
    def as_asked(self) -> "PreparedQuestions":
        """The same questions with the caller's own menus."""
        return self._untranslated if self.translations else self

    @cached_property
    def _untranslated(self) -> "PreparedQuestions":
        return PreparedQuestions(self._known, self._contents, translates=False)

    @cached_property
    def layout(self) -> QuestionLayout:
        return QuestionLayout(self.standings, self._known.out_of_scope)

    @property
    def redacted(self) -> Mapping[str, Question]:
        """The questions as the model reads them."""
        if not self._known.redacts:
            return self.by_id
        return {name: standing.redacted for name, standing in zip(self.by_id, self.standings, strict=True)}

    def select(self, indices: Sequence[int]) -> "PreparedQuestions":
        return self._known.recall(tuple(self._contents[index] for index in indices))


class KnownQuestions:
    """A model's trained questions and costs, looked up by id or by what a question says."""

    def __init__(self, manifest: Manifest, translates: bool = True) -> None:
        self.taxonomy = Taxonomy(manifest.spec.questions if translates else None)
        self._trained = manifest.spec.questions
        self._match = manifest.spec.match
        self._unwraps = manifest.spec.unwraps
        self._policies = manifest.policies
        self._redactor = Redactor(manifest.spec.redact, never_fails=True)
        self._calibrated_on = manifest.temperatures.profiles
        self._words = manifest.words.questions if manifest.words else []
        # A probe changes no other question's answers, however alike the two look.
        self._open_types = {
            known.question.type for known in self._trained or () if known.is_wildcard and manifest.spec.probes
        }
        self._taken = manifest.takeover.taken if manifest.takeover else {}
        self.redacts = bool(manifest.spec.redact)
        self.out_of_scope = manifest.topics.out_of_scope if manifest.topics else []
        self._standings: dict[bytes, Standing] = {}
        self._sets: dict[Contents, PreparedQuestions] = {}

    @cached_property
    def by_id(self) -> dict[str, Question]:
        """The questions that can be asked by id. Where several share one, the later ones are numbered."""
        trained = self._trained or ()
        named = [(known.id, known.question) for known in trained if not (known.varies or known.superseded)]
        for policy in self._policies:
            match = self._match(policy.question)
            if not (match and match.is_same_question and not match.trained.varies):
                named.append((policy.name, policy.question))
        questions: dict[str, Question] = {}
        ids = {name for name, _ in named}
        listed = set()
        for name, question in named:
            key = content_key(question)
            if key not in listed:
                listed.add(key)
                free = name
                number = 1
                while free in questions or (number > 1 and free in ids):
                    number += 1
                    free = f"{name}_{number}"
                questions[free] = question
        return questions

    def listing(self) -> dict[str, dict[str, Any]]:
        """Returns each question by id, as a request would give it, with its `costs` if it has any."""
        listed = {}
        for name, question in self.by_id.items():
            listed[name] = question.model_dump()
            if policy := self.standing(question).policy:
                listed[name]["costs"] = policy.costs.model_dump(exclude_defaults=True)
        return listed

    @cached_property
    def _own_contents(self) -> dict[str, bytes]:
        return {name: content_json(question) for name, question in self.by_id.items()}

    @cached_property
    def own(self) -> PreparedQuestions:
        """All the questions that can be asked by id."""
        return PreparedQuestions(self, tuple(self._own_contents.items()))

    def prepare_own(self) -> None:
        """Does now what the first request would otherwise wait for."""
        if 0 < len(self.by_id) <= MAX_PREPARED_AT_LOAD:
            _ = self.own.layout

    def prepare_request(self, request: QuestionsDocument) -> PreparedQuestions:
        """Returns the request's own questions, or those that its `x_ask` names."""
        if request.x_ask is None:
            return self.prepare(request.questions)
        if not self.by_id:
            raise InputError("x_ask: the model has no fixed questions. Give `questions`.")
        if request.x_ask == "all":
            return self.own
        for name in request.x_ask:
            if name not in self.by_id:
                shown = name[:100]
                raise InputError(f"x_ask: the model has no question {shown!r}. {suggest(shown, self.by_id)}")
        return self.recall(tuple({name: self._own_contents[name] for name in request.x_ask}.items()))

    def prepare(self, questions: Mapping[str, Question]) -> PreparedQuestions:
        return self.recall(tuple((name, content_json(question)) for name, question in questions.items()))

    def recall(self, contents: Contents) -> PreparedQuestions:
        prepared = self._sets.get(contents)
        if prepared is None:
            prepared = PreparedQuestions(self, contents)
            if len(self._sets) >= MAX_REMEMBERED_SETS:
                self._sets.clear()
            if prepared.num_bytes <= MAX_SET_BYTES:
                self._sets[contents] = prepared
        return prepared

    def standing(self, question: Question, content: bytes | None = None) -> Standing:
        key = content or content_json(question)
        standing = self._standings.get(key)
        if standing is None:
            standing = self._judge(question)
            if len(self._standings) >= MAX_QUESTIONS:
                self._standings.clear()
            if len(key) <= MAX_BYTES:
                self._standings[key] = standing
        return standing

    def find_policies(self, question: Question) -> list[ActionPolicy]:
        """Returns this question's policies under any menu, the nearest and then the latest first."""
        match = self._match(question)
        key = content_key(question)
        trained = match.trained if match and match.is_same_question and not match.trained.varies else None

        def is_worded_alike(other: Question) -> bool:
            if get_wording(other) == get_wording(question):
                return True
            return trained is not None and trained.is_worded_like(other, self._unwraps)

        def nearness(policy: ActionPolicy) -> tuple[bool, float]:
            return content_key(policy.question) == key, menu_likeness(policy.question, question)

        same_type = [policy for policy in self._policies if policy.question.type == question.type]
        alike = [policy for policy in same_type if is_worded_alike(policy.question)]
        with_like_menu = [policy for policy in reversed(alike) if menu_likeness(policy.question, question)]
        return sorted(with_like_menu, key=nearness, reverse=True)

    def _is_trained(self, question: Question, match: Match | None) -> bool | None:
        """Whether the model trained on it. None if it may have: its wordings varied, or it lists none."""
        if self._trained is not None:
            if not (match and match.is_same_question):
                return None if question.type in self._open_types else False
            return None if "instructions" in match.trained.varies else True
        if content_hash(question) in self._calibrated_on:
            return True
        return None if not self._calibrated_on or question.type in self._calibrated_on else False

    def _judge(self, asked: Question) -> Standing:
        question = self._redactor.question(asked)
        match = self._match(question)
        if taken := self._taken and self._taken.get(content_hash(asked)):
            in_words = self._find_in_words(question, match)
            return Standing(None, taken.warnings, question, asked.outcomes, in_words, taken.min_lead)
        warnings = []
        is_trained = self._is_trained(question, match)
        if is_trained is False:
            message = "The model has no record of training on this question, so the answer may be a guess."
            warnings.append(QuestionWarning(type="untrained_question", message=message))
        elif match and match.is_same_question:
            options = match.new_options(question)
            if options:
                message = f"The model never trained on {_named(options)}, as given here."
                warnings.append(QuestionWarning(type="untrained_option", message=message))

        alike = self.find_policies(question)
        policy = next(filter(None, (known.carry_over(asked, question) for known in alike)), None)
        reason = self._why_costs_are_lost(question, alike, is_trained) if policy is None else None
        if reason:
            warnings.append(QuestionWarning(type="costs_lost", message=f"{reason}, so the action is review."))
        return Standing(policy, warnings, question, asked.outcomes, self._find_in_words(question, match))

    def _find_in_words(self, question: Question, match: Match | None) -> InWords | None:
        start = 0
        for number, own in enumerate(self._words):
            if match and self._trained and match.trained is self._trained[own.index]:
                places = match.find_places(question)
                return InWords(number, [start + place for place in places]) if places else None
            start += own.outcomes
        return None

    def _why_costs_are_lost(
        self, question: Question, alike: Sequence[ActionPolicy], is_trained: bool | None
    ) -> str | None:
        """Returns why a question that may have had costs has none, or None if it never had any.

        Whatever may be a rewording of a question with costs counts, since its caller awaits an action.
        """
        if alike:
            return f"The costs of {alike[0].name!r} do not cover this menu"
        if is_trained is None:
            may_have_had_some = any(policy.question.type == question.type for policy in self._policies)
        else:
            may_have_had_some = not is_trained and bool(self._policies)
        return "None of the model's costs is for a question worded like this" if may_have_had_some else None


def _named(options: Sequence[str]) -> str:
    return join_first([repr(name[:60]) for name in options[:_MAX_NAMED]], len(options))
