"""Rendering in the `pair` layout: one sequence for each option, as the backbone was trained on two texts.

    [CLS] STATE [SEP] OPTION [SEP]

A Noul that does not describe "no" is one pair, of the state and its claim. A reranker's query is the claim.
Checkpoints are trained on these exact tokens. Any change needs a new template version.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from branchwise.contract.requests import Choice, Noul, Question, Score
from branchwise.model.encoder.sequences import RenderedSequences, ScoredSequence
from branchwise.model.encoder.text import EncoderRenderer, make_key
from branchwise.model.prose import as_prose
from branchwise.model.rendering import Rendered, require_within
from branchwise.model.spec import PairSettings
from branchwise.model.tokenizer import Tokens

# An entailment model needs a statement, and transformers' zero-shot pipeline makes this one of a name.
_HYPOTHESIS = "This example is {}."


@dataclass(frozen=True)
class PairQuestion:
    """The tokens before and after the state, in each of a question's sequences."""

    frames: Sequence[tuple[Tokens, Tokens]]
    num_logits: int
    """Of each sequence: its score, or the logits of no and yes."""

    @cached_property
    def lengths(self) -> list[int]:
        return [len(before) + len(after) for before, after in self.frames]

    @property
    def num_tokens(self) -> int:
        return max(self.lengths)


class PairRenderer(EncoderRenderer[PairQuestion, Tokens]):
    @property
    def settings(self) -> PairSettings:
        assert self.template.pair
        return self.template.pair

    def _tokenise_states(self, states: Sequence[Any]) -> list[Tokens]:
        return self._encode_many(list(map(as_prose, states)), "the state")

    def _describe_name(self, name: str) -> str:
        spoken = name if " " in name else name.replace("_", " ")
        return _HYPOTHESIS.format(spoken) if self.settings.is_entailment and " " not in name else spoken

    def _option_texts(self, question: Question) -> list[str]:
        if isinstance(question, Choice):  # a described option's name is often only a passage's id
            return [as_prose(text or self._describe_name(name)) for name, text in question.criteria.items()]
        if isinstance(question, Score):
            return list(map(as_prose, question.criteria))
        assert question.criteria
        return [as_prose(question.criteria.false), as_prose(question.criteria.true or "yes")]

    def _prepare(self, question: Question) -> PairQuestion:
        start, end = (self.template.start_token,), (self.template.delimiter_token,)
        between = tuple(self.settings.between)
        instructions = as_prose(question.instructions or "")
        sides = question.criteria if isinstance(question, Noul) else None
        if isinstance(question, Noul) and not (sides and sides.false):
            claim = self._encode(
                f"{instructions} {as_prose((sides and sides.true) or '')}".strip(), "a question"
            )
            if self.settings.is_entailment:
                return PairQuestion([(start, between + claim + end)], 2)
            return PairQuestion([(start + claim + between, end)], 2)
        texts = self._option_texts(question)
        if instructions and (self.settings.reads_instructions or not isinstance(question, Choice)):
            texts = [f"{instructions} {text}" for text in texts]
        options = self._encode_many(texts, "an option")
        return PairQuestion([(start, between + option + end) for option in options], 1)

    def _assemble(self, states: Sequence[Tokens], questions: Sequence[PairQuestion], usage: int) -> Rendered:
        limits, mend = self.spec.limits, "Spread the options over several requests."
        lengths = [length for question in questions for length in question.lengths]
        usage = len(states[-1]) + sum(lengths)  # the caller counted only each question's longest option
        require_within(usage, limits.request_tokens, "the request", mend)
        total = len(lengths) * sum(map(len, states)) + len(states) * sum(lengths)
        what = "the request, with its state repeated beside each option,"
        require_within(total, limits.forest_tokens, what, mend)
        asked = [
            [_make_sequence(before + state + after, question.num_logits) for before, after in question.frames]
            for state in states
            for question in questions
        ]
        return RenderedSequences(asked, usage)


def _make_sequence(tokens: Tokens, num_logits: int) -> ScoredSequence:
    return ScoredSequence(make_key(tokens, (num_logits,)), tokens, num_logits)
