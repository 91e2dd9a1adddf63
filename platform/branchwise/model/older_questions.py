"""The questions of a checkpoint whose manifest lists none, from what else it keeps."""

import json
from collections.abc import Callable
from pathlib import Path

from branchwise.contract.content import load_json
from branchwise.contract.costs import content_hash
from branchwise.contract.trained import Part, TrainedQuestion, questions_in
from branchwise.errors import InputError, located
from branchwise.model.manifest import Manifest

RECIPE = "recipe.json"
_TYPES = ("choice", "score", "noul")
_PARTS: tuple[Part, ...] = ("instructions", "criteria")


def recovered_questions(
    checkpoint: Path, manifest: Manifest, validation_records: Callable[[], str]
) -> list[TrainedQuestion] | None:
    """Its recipe's and, if it was calibrated on others too, those of its validation records."""
    questions = _questions_in_recipe(checkpoint)

    def listed() -> set[str]:
        return {content_hash(own.question) for own in questions}

    def lacks_some() -> bool:
        return not listed().union(_TYPES).issuperset(manifest.temperatures.profiles)

    if manifest.lineage.dataset and (not questions or lacks_some()):
        for own in questions_in(map(json.loads, filter(None, validation_records().split("\n")))):
            if own.varies or content_hash(own.question) not in listed():
                questions.append(own)
    if questions and lacks_some() and not any(own.varies for own in questions):
        questions += [TrainedQuestion.any_of(kind) for kind in _TYPES]
    return questions or None


def _questions_in_recipe(checkpoint: Path) -> list[TrainedQuestion]:
    """A source of labelled records names none."""
    if not (path := checkpoint / RECIPE).is_file():
        return []
    questions = []
    with located(str(path)):
        recipe = load_json(path.read_bytes())
        try:
            for source in recipe["sources"]:
                for name, mapping in source["questions"].items():
                    varies = [part for part in _PARTS if mapping[f"{part}_from"]]
                    questions.append(TrainedQuestion.of(name, mapping, varies))
                    questions[-1].rewordings = mapping["rewordings"] or []
        except (AttributeError, KeyError, TypeError, ValueError):
            raise InputError("it is damaged. Copy the checkpoint again from its source.") from None
    return questions
