"""The promotion policy's schema. Its defaults are in policy.yaml."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from branchwise.contract.schema import AnyCase, Section, validated
from branchwise.errors import InputError, error_prefix
from branchwise.formats.yaml import Versioned, read_mapping, yaml_format

DEFAULT = Path(__file__).with_name("policy.yaml")
_NOT_LIMITS = {"confidence", "when_unsure"}

Fraction = Annotated[float, Field(ge=0, le=1)] | None
Amount = Annotated[float, Field(ge=0)] | None


class Floors(Section):
    questions: Annotated[int, Field(ge=0)] | None
    calibration_questions: Annotated[int, Field(ge=0)] | None
    accuracy: Fraction
    accuracy_over_majority: Annotated[float, Field(ge=-1, le=1)] | None
    macro_f1: Fraction
    automatable: Fraction
    needle_recall: Fraction

    def by_split(self) -> dict[str, int]:
        """The fewest labelled questions in each split that the gate depends on."""
        return {"validation": self.questions or 0, "calibration": self.calibration_questions or 0}


class Ceilings(Section):
    ece: Fraction
    nll: Amount
    brier: Amount
    confident_errors: Fraction
    flip_rate: Fraction
    raw_flip_rate: Fraction
    subset_flip_rate: Fraction
    irrelevant_shift: Amount


class Margins(Section):
    accuracy: Fraction
    nll: Amount
    confidence: Annotated[float, Field(ge=0.5, le=0.995)]
    """Of each end of the interval."""
    when_unsure: Annotated[Literal["pass", "refuse"], AnyCase]


class Policy(Versioned):
    stored_as = yaml_format("the policy")

    calibrated: bool
    keeps_costs: bool
    checks: list[Annotated[Literal["isolation", "packed", "forgery"], AnyCase]]
    at_least: Floors
    at_most: Ceilings
    overall: Margins
    per_task: Margins


def load_policy(path: Path | None = None) -> Policy:
    document = read_mapping(DEFAULT)
    for key, value in read_mapping(path).items() if path else ():
        if value is None and isinstance(document.get(key), dict | list):
            raise InputError(f"{path}: `{key}` is empty. Fill it in, remove it, or write `{key}: off`.")
        if str(value).lower() == "off" and isinstance(section := document.get(key), dict | list):
            value = [] if isinstance(section, list) else dict.fromkeys(section.keys() - _NOT_LIMITS)
        are_sections = isinstance(value, dict) and isinstance(document.get(key), dict)
        document[key] = document[key] | value if are_sections else value
    with error_prefix(str(path or DEFAULT)):
        return validated(Policy, document)
