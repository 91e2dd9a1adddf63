"""Template 4: kev's layout, which any2jev follows. With ^ after each token that is read:

    <state> STATE | <question> INSTRUCTIONS <option> A </option>^ <option> B </option>^ <decide>^

The published weights were trained on these exact tokens.
"""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from branchwise.contract.requests import Choice, NoulCriteria, Question, Score
from branchwise.model.spec import BracketTemplate, ModelSpec
from branchwise.model.tokenizer import SafeTokenizer, Tokens
from branchwise.model.tree.foreign.renderer import ForeignRenderer
from branchwise.model.tree.forest import extend
from branchwise.model.tree.render import Asked, RenderedQuestion

# What looks like a special token gets broken bars.
_LOOKS_SPECIAL = {"kev": re.compile(r"<\|([A-Za-z0-9_]+)\|>"), "any2jev": re.compile(r"<\|([^|<>]{1,64})\|>")}
_BOOLEANS = {"kev": ("False", "True"), "any2jev": ("false", "true")}


def outline(content: Any, booleans: tuple[str, str], indent: str = "") -> str:
    """Writes JSON as `key: value` lines and `- ` items, with each level two spaces deeper."""
    deeper = f"{indent}  "
    if isinstance(content, list):
        return "\n".join(f"{indent}- {outline(item, booleans, deeper).lstrip()}" for item in content)
    if isinstance(content, dict):
        lines = []
        for key, value in content.items():
            gap = "\n" if isinstance(value, dict | list) else " "
            lines.append(f"{indent}{key}:{gap}{outline(value, booleans, deeper)}")
        return "\n".join(lines)
    if isinstance(content, bool):
        return booleans[content]
    return "" if content is None else str(content)


class BracketRenderer(ForeignRenderer):
    template: BracketTemplate

    def __init__(self, tokenizer: SafeTokenizer, spec: ModelSpec, owner: bytes = b"") -> None:
        super().__init__(tokenizer, spec, owner)
        self._branch = self._remembering(self._new_branch)

    def _ask(self, state: Any, questions: Iterable[Question]) -> Asked:
        tokens = (self.template.delimiters[0], *self._encode(self._text(state), "the state"))
        state_path = extend(None, tokens, (), True, self._owner)
        uncounted = len(tokens)
        for question in questions:
            branch, reads, order = self._branch(question)
            path = extend(state_path, branch, reads)
            no_names = ((),) * len(order)
            yield (
                RenderedQuestion(question.type, "pointer", [path], len(order), no_names, order),
                uncounted + len(branch),
            )
            uncounted = 0

    def _new_branch(self, question: Question) -> tuple[Tokens, list[int], Sequence[int]]:
        """Returns the question's tokens, its reads and the order of its options."""
        _, asks, opens, closes, decides = self.template.delimiters
        tokens = [asks, *self._encode(self._text(question.instructions), "a question")]
        options = self._options(question)
        order = self._order_options(question)
        reads = []
        for index in order:
            tokens += [opens, *self._encode(options[index], "a question", len(tokens)), closes]
            reads.append(len(tokens) - 1)
        return (*tokens, decides), [*reads, len(tokens)], order

    def _options(self, question: Question) -> list[str]:
        if isinstance(question, Score):
            return list(map(self._text, question.criteria))
        if isinstance(question, Choice):
            described = question.criteria
        else:
            sides = question.criteria or NoulCriteria()
            described = {"no": sides.false, "yes": sides.true}
        return [
            self._text(name if meaning in (None, "") else f"{name}: {self._text(meaning)}")
            for name, meaning in described.items()
        ]

    def _text(self, content: Any) -> str:
        dialect = self.template.dialect
        return _LOOKS_SPECIAL[dialect].sub("<\u00a6\\1\u00a6>", outline(content, _BOOLEANS[dialect]))
