"""laya's own wording of the `joint` layout. What laya would truncate is read whole or refused."""

from typing import Any

from branchwise.contract.json import as_text
from branchwise.contract.requests import Choice, Noul, NoulCriteria, Question
from branchwise.model.encoder.joint.render import JointRenderer
from branchwise.model.tokenizer import Tokens


class LayaRenderer(JointRenderer):
    """Writes structured content as JSON, and leaves the underscores in options' names."""

    def _text(self, content: Any) -> str:
        return as_text(content)

    def _option_texts(self, question: Question) -> list[str]:
        def text_or(content: Any, default: str) -> str:
            return default if content in (None, "") else self._text(content)

        if isinstance(question, Choice):
            described = ((name, text_or(content, "")) for name, content in question.criteria.items())
            return [f"{name}: {text}" if text else name for name, text in described]
        if isinstance(question, Noul):
            sides = question.criteria or NoulCriteria()
            return [
                f"false: {text_or(sides.false, 'no, the statement does not hold')}",
                f"true: {text_or(sides.true, 'yes, the statement holds')}",
            ]
        return super()._option_texts(question)

    def _encode(self, text: str, what: str, spent: int = 0) -> Tokens:
        assert self.template.marker_token is not None
        marker = str(self.tokenizer.backend.id_to_token(self.template.marker_token))
        return super()._encode(text.replace(marker, " "), what, spent)
