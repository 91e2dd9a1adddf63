"""What every command returns. A result's dump is its command's `--json`."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

Interval = list[float]


class Result(BaseModel):
    """The base of every command's result."""

    # Or a new figure that nobody declared here would vanish from the output.
    model_config = ConfigDict(extra="forbid")

    def dump(self) -> dict[str, Any]:
        """Returns the result as JSON values. A field that was never set is left out."""
        return self.model_dump(mode="json", exclude_unset=True)


class ModelResult(Result):
    """A result that is about one model."""

    model: str
    """The model that the result is about, such as `models:/tickets/2`."""


class Measured(ModelResult):
    """A result whose figures are against real labels or, for lack of them, against a teacher's answers."""

    agreement_with: list[str] = Field(default=[], exclude_if=lambda teachers: not teachers)
    """The teachers, if every figure is against their answers and not against real labels. Each `accuracy` is
    then called `agreement`."""

    def dump(self) -> dict[str, Any]:
        document = super().dump()
        return dict(_as_agreement(document)) if self.agreement_with else document


def _as_agreement(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_as_agreement, value))
    if not isinstance(value, dict):
        return value
    # Under a user's own name for a task or a slice there is always an object.
    names = {"accuracy": "agreement", "model_accuracy": "model_agreement"}
    return {
        key if isinstance(item, dict) else names.get(key, key): _as_agreement(item)
        for key, item in value.items()
    }
