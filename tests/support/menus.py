"""One question before and after its options are renamed, merged and added to."""

from branchwise.contract.records import Record
from branchwise.contract.trained import TrainedQuestion

RENAMED = {"red": "round", "green": "square", "blue": "square"}
OLD_OPTIONS = ["red", "blue", "green", "small"]
NEW_OPTIONS = ["small", "round", "square", "large"]


def choice(options, **fields):
    return {"type": "choice", "instructions": "which box", "criteria": dict.fromkeys(options), **fields}


def trained_choice(options, renamed=None, name="kind"):
    return TrainedQuestion.build(name, choice(options)).model_copy(update={"renamed": renamed or {}})


def record_of(options, state="a box", **answer):
    return Record.model_validate({"state": state, "questions": {"kind": choice(options, **answer)}})


OLD = trained_choice(OLD_OPTIONS)
NEW = trained_choice(NEW_OPTIONS, RENAMED)
