"""Rendering in the `apart` layout: every text is its own sequence, or several if it is long.

    state           [CLS] STATE [SEP]           (a long one in windows of near-equal length)
    instructions    [CLS] INSTRUCTIONS [SEP]
    each option     [CLS] OPTION [SEP]

A Noul's options are what "no" and "yes" mean. Checkpoints are trained on these exact tokens. Any change
needs a new template version.
"""

import hashlib
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, Self, cast

import numpy as np

from branchwise.contract.requests import Choice, NoulCriteria, Question, Score
from branchwise.contract.trained import get_menu, pair_options
from branchwise.model.encoder.text import EncoderRenderer, make_key
from branchwise.model.prose import NO_COLUMNS, as_prose, choice_options, read_prose
from branchwise.model.rendering import Rendered
from branchwise.model.spec import ModelSpec
from branchwise.model.tokenizer import SafeTokenizer, Tokens

# What a Noul's "no" means by default. Some backbones find all texts alike, so no fixed cosine would do.
OTHERWISE = "Something else."
NO_ROW = 0
_STATE_DIGEST = hashlib.blake2b(digest_size=16, person=b"state")


class OptionTable:
    """The row of the head's table for each option that the model trained on."""

    def __init__(self, spec: ModelSpec) -> None:
        self._questions = questions = spec.questions or []
        self._match = spec.match
        sizes = [0 if "criteria" in known.varies else len(known.question.outcomes) for known in questions]
        *starts, self.num_rows = accumulate(sizes, initial=NO_ROW + 1)
        self._starts = dict(zip(map(id, questions), starts, strict=True))

    def rows(self, asked: Question) -> tuple[int, ...]:
        """Returns each outcome's row, or NO_ROW.

        A Choice keeps its rows under other words. Scales and yes-or-no are shared by unrelated questions.
        """
        menu = get_menu(asked)
        match = self._match(asked)
        if not match or "criteria" in match.trained.varies:
            return (NO_ROW,) * len(menu)
        if not (match.is_same_question or isinstance(asked, Choice)):
            return (NO_ROW,) * len(menu)
        start = self._starts[id(match.trained)]
        pairs = pair_options(get_menu(match.trained.question), menu)
        return tuple(start + pairs[index] if index in pairs else NO_ROW for index in range(len(menu)))

    def match_rows(self, earlier: "OptionTable") -> list[int]:
        """Returns, for each of its rows, the earlier table's row for the same option."""
        rows = [NO_ROW]
        for known in self._questions:
            if "criteria" not in known.varies:
                rows += earlier.rows(known.recall_names(earlier._questions))
        return rows


@dataclass(slots=True)
class WindowedText:
    """A text that becomes one vector. Its length leaves out the tokens around each window."""

    key: bytes
    windows: Sequence[Tokens]
    num_tokens: int
    length: int
    prose: str
    columns: Mapping[str, float]

    def __len__(self) -> int:
        return self.length


def distinct_windows(texts: Sequence[WindowedText]) -> list[Tokens]:
    return sorted(dict.fromkeys(window for text in texts for window in text.windows), key=len)


@dataclass(frozen=True)
class ApartQuestion:
    """A question's texts: its instructions, and then each outcome's."""

    key: bytes
    texts: Sequence[WindowedText]
    rows: tuple[int, ...]
    num_tokens: int

    @cached_property
    def row_array(self) -> np.ndarray:
        return np.array(self.rows)


@dataclass
class RenderedApart(Rendered):
    """States and the questions about each. Its parts are the states and the questions."""

    asked: Sequence[tuple[WindowedText, Sequence[ApartQuestion]]]
    usage_tokens: int

    @cached_property
    def parts(self) -> Mapping[bytes, int]:
        parts = {}
        for state, questions in self.asked:
            parts[state.key] = state.num_tokens
            parts.update({question.key: question.num_tokens for question in questions})
        return parts

    @cached_property
    def compute_tokens(self) -> int:  # type: ignore[override]
        return sum(self.parts.values())

    @property
    def affinity_key(self) -> list[bytes]:
        state, questions = self.asked[0]
        return [*(question.key for question in questions), state.key]

    @property
    def outcome_counts(self) -> list[int]:
        return [len(question.rows) for _, questions in self.asked for question in questions]

    @property
    def question_keys(self) -> list[Hashable]:
        return [(state.key, question.key) for state, questions in self.asked for question in questions]

    @property
    def longest_sequence(self) -> int:
        return max(
            state.num_tokens + question.num_tokens
            for state, questions in self.asked
            for question in questions
        )

    def count(self, token: int) -> int:
        texts = [state for state, _ in self.asked]
        texts += [text for _, questions in self.asked for question in questions for text in question.texts]
        return sum(window[1:-1].count(token) for text in texts for window in text.windows)

    def concat(self, other: Self) -> Self:
        return type(self)([*self.asked, *other.asked], self.usage_tokens)


def aparts(requests: Sequence[Rendered]) -> Sequence[RenderedApart]:
    """Narrows the type: a network or an engine is only ever given what its own renderer made."""
    return cast(Sequence[RenderedApart], requests)


def _option_texts(question: Question) -> list[str]:
    if isinstance(question, Choice):
        return list(choice_options(question))
    if isinstance(question, Score):
        return list(map(as_prose, question.criteria))
    sides = question.criteria or NoulCriteria()
    return [as_prose(sides.false or OTHERWISE), as_prose(sides.true or question.instructions or OTHERWISE)]


class ApartRenderer(EncoderRenderer[ApartQuestion, WindowedText]):
    """Renders requests in the `apart` layout. The options' order changes nothing, so it is the caller's."""

    gains_by_batches = True

    def __init__(self, tokenizer: SafeTokenizer, spec: ModelSpec, owner: bytes = b"") -> None:
        super().__init__(tokenizer, spec, owner)
        self.table = OptionTable(spec)
        # A prefix's closing space belongs to the first word, as it would if the two were one text.
        prefixes = self.template.state_prefix, self.template.option_prefix
        self._state_opening, self._option_opening = (
            (self.template.start_token, *tokenizer.encode(prefix.rstrip())) for prefix in prefixes
        )
        self._state_space, self._option_space = (prefix[len(prefix.rstrip()) :] for prefix in prefixes)
        self._closing = (self.template.delimiter_token,)
        self._window = self.template.window

    def _tokenise_states(self, states: Sequence[Any]) -> list[WindowedText]:
        texts, features = read_prose(states, self.spec.columns)
        encoded = self._encode_many([self._state_space + text for text in texts], "the state")
        windowed = []
        for text, columns, tokens in zip(texts, features, encoded, strict=True):
            # The key is of the text, since the words tell apart what the tokenizer does not, such as emoji.
            digest = _STATE_DIGEST.copy()
            if columns:
                digest.update(repr(columns).encode() + b"\xff")  # no text has that byte
            digest.update(text.encode())
            windowed.append(self._windowed(digest.digest(), self._state_opening, tokens, text, columns))
        return windowed

    def _windowed(
        self, key: bytes, opening: Tokens, tokens: Tokens, prose: str, columns: Mapping[str, float]
    ) -> WindowedText:
        whole = opening + tokens + self._closing
        if len(whole) <= self._window or not tokens:
            return WindowedText(key, (whole,), len(whole), len(tokens), prose, columns)
        count = math.ceil(len(tokens) / max(1, self._window - len(opening) - 1))
        bounds = pairwise(number * len(tokens) // count for number in range(count + 1))
        windows = [opening + tokens[start:end] + self._closing for start, end in bounds]
        return WindowedText(key, windows, sum(map(len, windows)), len(tokens), prose, columns)

    def _prepare(self, question: Question) -> ApartQuestion:
        texts = []
        total = 0
        for text in (as_prose(question.instructions or question.type), *_option_texts(question)):
            tokens = self._encode(self._option_space + text, "a question", total)
            texts.append(self._windowed(make_key(tokens), self._option_opening, tokens, text, NO_COLUMNS))
            total += texts[-1].num_tokens
        rows = self.table.rows(question)
        return ApartQuestion(make_key(rows, *(text.key for text in texts)), texts, rows, total)

    def _assemble(
        self, states: Sequence[WindowedText], questions: Sequence[ApartQuestion], usage: int
    ) -> Rendered:
        if len(states) == 1:
            return RenderedApart(((states[0], questions),), usage)
        return RenderedApart([(state, questions) for state in states], usage)
