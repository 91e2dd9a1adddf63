"""Template 5: transformers' decision format. transformers writes each question's prompt, in Jinja's sandbox.

The prompts are tokenised whole, as there. Whatever they all begin with is then computed once.
"""

import re
import threading
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import takewhile
from typing import Any

from tokenizers import Tokenizer

from branchwise.contract.json import as_text
from branchwise.contract.requests import Choice, Noul, Question
from branchwise.errors import InputError, first_line
from branchwise.model.rendering import SPREAD, require_within
from branchwise.model.spec import JinjaTemplate, ModelSpec
from branchwise.model.tokenizer import SafeTokenizer
from branchwise.model.tree.foreign.renderer import ForeignRenderer
from branchwise.model.tree.forest import extend
from branchwise.model.tree.render import Asked, Labelling, RenderedQuestion

_SENTINELS = ("<|mark|>", "<|split|>")
# Each prompt repeats the state, so this bounds the time that tokenising a request takes.
MAX_TOKENISED = 2**21


class JinjaRenderer(ForeignRenderer):
    template: JinjaTemplate

    def __init__(self, tokenizer: SafeTokenizer, spec: ModelSpec, owner: bytes = b"") -> None:
        super().__init__(tokenizer, spec, owner)
        spellings = [*_SENTINELS, *(str(tokenizer.backend.id_to_token(token)) for token in self._reserved)]
        self._control_token = re.compile("|".join(map(re.escape, spellings)))
        self._beginnings = tuple(
            {spelling[:end] for spelling in spellings for end in range(1, len(spelling))}
        )
        # transformers switches its tokenizer's settings while it encodes.
        self._one_at_a_time = threading.Lock()

    @cached_property
    def _stock(self) -> tuple[Any, Any]:
        """transformers' settings and tokenizer. That is a copy, since it gains the sentinels."""
        import transformers

        backend = Tokenizer.from_str(self.tokenizer.backend.to_str())
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend, **self.template.tokenizer_settings
        )
        settings = self.template.settings | {"sanitize_control_tokens": True}
        return transformers.decision.DecisionConfig(**settings), tokenizer

    def _ask(self, state: Any, questions: Iterable[Question]) -> Asked:
        asked = [self.spec.as_trained(question) for question in questions]
        state_tokens = len(self._encode(as_text(state), "the state"))
        what = "the request, with its state repeated under each question,"
        require_within(state_tokens * len(asked), MAX_TOKENISED, what, "Spread them over several requests.")
        state = self._as_plain_text(state)
        prompts = []
        usage = state_tokens
        for question in asked:
            prompts.append(self._prompt(state, question))
            usage += len(prompts[-1]) - state_tokens
            require_within(usage, self.spec.limits.request_tokens, "the request", SPREAD)

        # Each keeps a token of its own, to be read at.
        columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
        shared = [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]
        root = extend(None, shared, (), True, self._owner) if shared else None
        uncounted = state_tokens
        for question, prompt in zip(asked, prompts, strict=True):
            ending = prompt[len(shared) :]
            path = extend(root, ending, [len(ending) - 1], False, self._owner)
            order = self._order_options(question)
            rendered = RenderedQuestion(
                question.type, "label", [path], len(order), (), order, [self._labels(question)]
            )
            yield rendered, uncounted + max(0, len(prompt) - state_tokens)
            uncounted = 0

    def _order_options(self, question: Question) -> Sequence[int]:
        if isinstance(question, Noul):
            return list(map(question.outcomes.index, self.template.settings["noul_options"]))
        return super()._order_options(question)

    def _labels(self, question: Question) -> Labelling:
        order = self._order_options(question)
        indices = sorted(range(len(order)), key=order.__getitem__)
        tokens = self.template.label_tokens
        first_row = self.template.first_rows[question.type]
        return Labelling(
            1.0,
            [tokens[question.type][index] if tokens else 0 for index in indices],
            [first_row + index for index in indices],
        )

    def _prompt(self, state: Any, question: Question) -> list[int]:
        """Returns the prompt's tokens, up to where it is read."""
        content = question.model_dump(include={"type", "instructions", "criteria"})
        limit = self.spec.limits.path_tokens
        require_within(self.tokenizer.min_tokens(as_text(content)), limit, "a question", "Shorten it.")
        if isinstance(question, Choice):
            options = list(question.criteria.items())
            content["criteria"] = dict(options[index] for index in self._order_options(question))
        request = {"state": state, "questions": {"question": self._as_plain_text(content)}}
        with self._one_at_a_time:
            settings, tokenizer = self._stock
            try:
                ((inputs, (parsed,)),) = settings.prepare_inputs(request, tokenizer)
            except Exception as error:  # a template may raise anything
                raise InputError(
                    f"The model's own template refuses the question: {first_line(error)}"
                ) from None
        marks = inputs["marks"].tolist()
        if len(marks) != 1 or not marks[0] or len(parsed.options) != len(question.outcomes):
            raise InputError("The model's own template must mark one place to read, after some text.")
        return list(inputs["input_ids"][0, : marks[0]].tolist())

    def _as_plain_text(self, content: Any) -> Any:
        """Spells out control tokens. transformers' own care misses keys, and objects printed whole."""
        if isinstance(content, str):
            text = self._control_token.sub(lambda found: " ".join(found[0]), content)
            # The template's next field could finish a token that this one begins.
            return f"{text} " if text.endswith(self._beginnings) else text
        if isinstance(content, list):
            return list(map(self._as_plain_text, content))
        if isinstance(content, dict):
            plain = {self._as_plain_text(key): self._as_plain_text(value) for key, value in content.items()}
            if len(plain) < len(content):
                raise InputError(
                    "Two keys are the same once their control tokens are spelled out. Rename one."
                )
            return plain
        return content
