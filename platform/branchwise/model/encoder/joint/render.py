"""Rendering in the `joint` layout, which follows laya's: one sequence for each question.

    [CLS] TYPE question: INSTRUCTIONS [SEP] [MASK] OPTION [MASK] OPTION ... [SEP] STATE [SEP]

Each option is read at the marker before it. Nothing is truncated: a sequence past the context is refused.
Checkpoints are trained on these exact tokens. Any change needs a new template version.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from branchwise.contract.requests import TYPES, Choice, NoulCriteria, Question, Score
from branchwise.model.encoder.sequences import RenderedSequences, ScoredSequence
from branchwise.model.encoder.text import EncoderRenderer, make_key
from branchwise.model.prose import as_prose, choice_options
from branchwise.model.rendering import Rendered, require_within
from branchwise.model.tokenizer import Tokens


@dataclass(frozen=True)
class JointQuestion:
    """The tokens before the state."""

    opening: Tokens
    type_number: int
    markers: tuple[int, ...]
    """The position of each option's marker, in the caller's order."""

    @property
    def num_tokens(self) -> int:
        return len(self.opening) + 1


@dataclass(frozen=True)
class JointSequence(ScoredSequence):
    """One question about one state."""

    question: JointQuestion


class JointRenderer(EncoderRenderer[JointQuestion, Tokens]):
    def _text(self, content: Any) -> str:
        return as_prose(content)

    def _option_texts(self, question: Question) -> list[str]:
        if isinstance(question, Choice):
            return list(choice_options(question))
        if isinstance(question, Score):
            return [f"level {number}: {self._text(level)}" for number, level in enumerate(question.criteria)]
        sides = question.criteria or NoulCriteria()
        return [f"false: {as_prose(sides.false or 'no')}", f"true: {as_prose(sides.true or 'yes')}"]

    def _tokenise_states(self, states: Sequence[Any]) -> list[Tokens]:
        return list(map(self._state_tokens, states))

    def _state_tokens(self, state: Any) -> Tokens:
        return self._encode(self._text(state), "the state")

    def _prepare(self, question: Question) -> JointQuestion:
        template = self.template
        assert template.marker_token is not None
        instructions = f"{question.type} question: {self._text(question.instructions or '')}"
        opening = [template.start_token, *self._encode(instructions, "a question"), template.delimiter_token]
        texts = self._option_texts(question)
        markers = [0] * len(texts)
        for index in self._order_options(question):
            markers[index] = len(opening)
            opening += [template.marker_token, *self._encode(f" {texts[index]}", "a question", len(opening))]
        return JointQuestion((*opening, template.delimiter_token), TYPES.index(question.type), tuple(markers))

    def _assemble(self, states: Sequence[Tokens], questions: Sequence[JointQuestion], usage: int) -> Rendered:
        total = sum(len(state) + question.num_tokens for state in states for question in questions)
        what = "the request, with its state repeated under each question,"
        require_within(total, self.spec.limits.forest_tokens, what, "Spread them over several requests.")
        asked = []
        for state in states:
            for question in questions:
                tokens = (*question.opening, *state, self.template.delimiter_token)
                key = make_key(tokens, question.markers)
                asked.append([JointSequence(key, tokens, len(question.markers), question)])
        return RenderedSequences(asked, usage)
