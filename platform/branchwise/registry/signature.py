"""A version's MLflow signature: the columns that a DataFrame needs, and those that hold its answers."""

from collections.abc import Iterable
from pathlib import Path

from mlflow.models import ModelSignature
from mlflow.types import ColSpec, Schema
from mlflow.types.schema import AnyType

from branchwise.artifacts.checkpoint import RECIPE
from branchwise.decision.questions import KnownQuestions
from branchwise.formats.manifest import Manifest
from branchwise.rows.recipe import RECIPE_FORMAT, KeptRecipe
from branchwise.rows.source import Source


def make_signature(checkpoint: Path) -> ModelSignature:
    """Reads only the recipe and the manifest, and never the model."""
    faults = _list_texts(["warnings", "error"], required=False)
    if source := _find_source(checkpoint):
        inputs = list(dict.fromkeys(source.asking_columns))
        answers = {}
        for name, question in source.questions.items():
            answers[name] = "string" if question.type == "choice" else "double"
            answers[f"{name}.top_probability"] = "double"
        outputs = [ColSpec(kind, name, required=False) for name, kind in answers.items()]
        outputs += [fault for fault in faults if fault.name not in answers]
    elif KnownQuestions(Manifest.read(checkpoint)).by_id:
        inputs = ["state"]
        outputs = [*_list_texts(["answers"], required=False), *faults]
    else:
        inputs = ["state", "questions"]
        outputs = [*_list_texts(["model"]), ColSpec(AnyType(), "answers"), ColSpec(AnyType(), "usage")]
    # As text, a CSV's cells reach the model as they were written.
    signature = ModelSignature(Schema(_list_texts(inputs)), Schema(outputs))
    # So marked, it leaves checking to the model. Otherwise MLflow would make a DataFrame of every input,
    # drop the columns that are not listed, and convert the rest.
    signature._is_signature_from_type_hint = True
    return signature


def _list_texts(names: Iterable[str], required: bool = True) -> list[ColSpec]:
    return [ColSpec("string", name, required=required) for name in names]


def _find_source(checkpoint: Path) -> Source | None:
    """Returns the source by which a DataFrame is read, if the model trained on one task's table."""
    if not (checkpoint / RECIPE).is_file():
        return None
    recipe = RECIPE_FORMAT.read(KeptRecipe, checkpoint / RECIPE)
    return recipe.sources[0] if recipe.reads_one_table else None
