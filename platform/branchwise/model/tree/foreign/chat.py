"""Template 3: a stock chat model is asked in one user turn, and its reply is read at the labels' logits.

    OPENING STATE | INSTRUCTIONS A. OPTION B. OPTION ... CLOSING^

With `words`, the reply may be an option's own words. It is read only at the tokens where replies part, and
an option's logit is the log-probability of its reply when no other kind of reply is allowed.

A model leans towards some places and letters, whatever stands there. So the options may be listed in several
orders, and the logits for an empty state may be taken off. Each is only one more branch.

Checkpoints are trained on these exact tokens. Any change needs a new template version.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from branchwise.contract.json import as_text
from branchwise.contract.requests import Noul, NoulCriteria, Question
from branchwise.errors import InputError
from branchwise.model.spec import ChatTemplate, ModelSpec
from branchwise.model.tokenizer import SafeTokenizer, Tokens
from branchwise.model.tree.foreign.renderer import ForeignRenderer
from branchwise.model.tree.forest import Segment, extend
from branchwise.model.tree.render import Asked, Labelling, RenderedQuestion, list_options

EMPTY_STATE = "N/A"


@dataclass(frozen=True)
class _Ending:
    """Tokens that are read at the last, and the endings that go on from there."""

    tokens: Tokens
    labelling: Labelling
    further: Sequence["_Ending"] = ()

    def paths(self, parent: Segment, reusable: bool) -> Iterator[tuple[Segment, Labelling]]:
        path = extend(parent, self.tokens, [len(self.tokens) - 1], reusable)
        yield path, self.labelling
        for ending in self.further:
            yield from ending.paths(path, reusable)


@dataclass(frozen=True)
class _Branch:
    """A question's tokens: its instructions, and then an ending for each order of its options."""

    stem: Tokens
    endings: Sequence[_Ending]
    prior_weight: float

    def paths(self, state: Segment, reusable: bool = False) -> list[tuple[Segment, Labelling]]:
        stem = extend(state, self.stem, (), reusable)
        return [path for ending in self.endings for path in ending.paths(stem, reusable)]


def _fork(before: Tokens, replies: Mapping[int, Tokens], rows: Sequence[int], weight: float) -> _Ending:
    """Follows some outcomes' replies to where they part. None is the beginning of another."""
    columns = enumerate(zip(*replies.values(), strict=False))
    shared = next(index for index, tokens in columns if len(set(tokens)) > 1)
    by_token: dict[int, dict[int, Tokens]] = {}
    for outcome, reply in replies.items():
        by_token.setdefault(reply[shared], {})[outcome] = reply[shared + 1 :]
    outcomes = [list(rests) for rests in by_token.values()]
    labelling = Labelling(weight, list(by_token), [rows[each[0]] for each in outcomes], outcomes)
    further = [_fork((token,), rests, rows, weight) for token, rests in by_token.items() if len(rests) > 1]
    return _Ending(before + next(iter(replies.values()))[:shared], labelling, further)


def _orders(first: Sequence[int], max_orders: int) -> list[list[int]]:
    """Returns the order and its reverse, and then rotations of both that are spread over the list."""
    shifts = (max_orders + 1) // 2
    orders = []
    for number in range(shifts):
        offset = number * len(first) // shifts
        rotated = (*first[offset:], *first[:offset])
        orders += [rotated, rotated[::-1]]
    return list(map(list, dict.fromkeys(orders)))[:max_orders]


class ChatRenderer(ForeignRenderer):
    template: ChatTemplate

    def __init__(self, tokenizer: SafeTokenizer, spec: ModelSpec, owner: bytes = b"") -> None:
        super().__init__(tokenizer, spec, owner)
        self._branch = self._remembering(self._new_branch)
        self._opening = extend(None, self.template.opening, (), True, owner)
        self._empty_state = extend(self._opening, tokenizer.encode(EMPTY_STATE), (), True)

    def _ask(self, state: Any, questions: Iterable[Question]) -> Asked:
        tokens = self._encode(as_text(state), "the state")
        state_path = extend(self._opening, tokens, (), True)
        uncounted = state_path.end
        for question in questions:
            branch = self._branch(question)
            read = branch.paths(state_path)
            if prior_weight := branch.prior_weight:
                for path, each in branch.paths(self._empty_state, reusable=True):
                    read.append((path, replace(each, weight=-prior_weight * each.weight)))
            paths, labellings = zip(*read, strict=True)
            count = len(question.outcomes)
            rendered = RenderedQuestion(question.type, "label", paths, count, (), range(count), labellings)
            yield rendered, uncounted + len(branch.stem) + len(branch.endings[0].tokens)
            uncounted = 0

    def _new_branch(self, question: Question) -> _Branch:
        stem = self._encode(f"\n\n{as_text(question.instructions or '')}".rstrip(), "a question")
        if isinstance(question, Noul):
            return self._yes_or_no(stem, question.criteria or NoulCriteria())
        labels = self.template.labels
        # Indented, so that no line of a description passes for another option.
        options = [text.replace("\n", "\n   ") for _, text in list_options(question)]
        if len(options) > len(labels):
            raise InputError(
                f"This model has labels for {len(labels)} options, and a question has {len(options)}."
            )
        tokens = list(labels.values())
        orders = _orders(self._order_options(question), self.template.orders)
        replies = self._replies(question)
        endings = []
        for order in orders:
            rows = sorted(range(len(order)), key=order.__getitem__)
            if replies:
                menu = "".join(f"\n- {options[index]}" for index in order)
                asked = self._ending(f"{menu}\nReply with the best option.", stem)
                endings.append(
                    _fork(asked, {index: replies[index] for index in order}, rows, 1 / len(orders))
                )
                continue
            menu = "".join(
                f"\n{label}. {options[index]}" for label, index in zip(labels, order, strict=False)
            )
            asked = self._ending(f"{menu}\nReply with the best option's letter.", stem)
            endings.append(_Ending(asked, Labelling(1 / len(orders), [tokens[row] for row in rows], rows)))
        reading = (replies and self.template.words) or self.template
        return _Branch(stem, endings, reading.prior_weight)

    def _replies(self, question: Question) -> list[Tokens] | None:
        """Returns each option's words as a whole reply, or None if it is to be asked for a letter."""
        words = self.template.words
        if not words or len(question.outcomes) < words.from_options.get(question.type, math.inf):
            return None
        end = self.template.delimiter_token
        replies = [(*self._encode(f" {name}", "a question"), end) for name, _ in list_options(question)]
        return replies if len(set(replies)) == len(replies) > 1 else None

    def _yes_or_no(self, stem: Tokens, sides: NoulCriteria) -> _Branch:
        described = (("Yes", sides.true), ("No", sides.false))
        meanings = "".join(f"\n{word}: {as_text(meaning)}" for word, meaning in described if meaning)
        first_row = len(self.template.labels)
        labelling = Labelling(1.0, self.template.no_and_yes, (first_row, first_row + 1))
        ending = _Ending(self._ending(f"{meanings}\nReply with Yes or No.", stem), labelling)
        return _Branch(stem, [ending], self.template.prior_weight)

    def _ending(self, text: str, stem: Tokens) -> Tokens:
        return (*self._encode(text, "a question", len(stem)), *self.template.closing)
