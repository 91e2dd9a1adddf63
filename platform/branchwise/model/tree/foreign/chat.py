"""Template 3: a stock chat model is asked in one user turn, and its reply is read at the labels' logits.

    OPENING STATE | INSTRUCTIONS A. OPTION B. OPTION ... CLOSING^

A model leans towards some places and letters, whatever stands there. So the options may be listed in several
orders, and the logits for an empty state may be taken off. Each is only one more branch.

Checkpoints are trained on these exact tokens. Any change needs a new template version.
"""

from collections.abc import Iterable, Sequence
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
class _Branch:
    """A question's tokens: its instructions, and then an ending for each order of its options."""

    stem: Tokens
    endings: Sequence[Tokens]
    labellings: Sequence[Labelling]

    def paths(self, state: Segment, reusable: bool = False) -> list[Segment]:
        stem = extend(state, self.stem, (), reusable)
        return [extend(stem, ending, [len(ending) - 1], reusable) for ending in self.endings]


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
            paths = branch.paths(state_path)
            labellings = list(branch.labellings)
            if prior_weight := self.template.prior_weight:
                paths += branch.paths(self._empty_state, reusable=True)
                labellings += [
                    replace(each, weight=-prior_weight * each.weight) for each in branch.labellings
                ]
            count = len(question.outcomes)
            rendered = RenderedQuestion(question.type, "label", paths, count, (), range(count), labellings)
            yield rendered, uncounted + len(branch.stem) + len(branch.endings[0])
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
        endings = []
        labellings = []
        for order in orders:
            menu = "".join(
                f"\n{label}. {options[index]}" for label, index in zip(labels, order, strict=False)
            )
            endings.append(self._ending(f"{menu}\nReply with the best option's letter.", stem))
            rows = sorted(range(len(order)), key=order.__getitem__)
            labellings.append(Labelling(1 / len(orders), [tokens[row] for row in rows], rows))
        return _Branch(stem, endings, labellings)

    def _yes_or_no(self, stem: Tokens, sides: NoulCriteria) -> _Branch:
        described = (("Yes", sides.true), ("No", sides.false))
        meanings = "".join(f"\n{word}: {as_text(meaning)}" for word, meaning in described if meaning)
        first_row = len(self.template.labels)
        labelling = Labelling(1.0, self.template.no_and_yes, (first_row, first_row + 1))
        return _Branch(stem, [self._ending(f"{meanings}\nReply with Yes or No.", stem)], [labelling])

    def _ending(self, text: str, stem: Tokens) -> Tokens:
        return (*self._encode(text, "a question", len(stem)), *self.template.closing)
