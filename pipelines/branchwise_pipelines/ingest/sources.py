"""A recipe's sources, as the inputs that they name."""

from branchwise.errors import InputError, error_prefix
from branchwise.formats.dataset import Split
from branchwise.rows.row import Wanted
from branchwise_pipelines.decision_log.source import LoggedDecisions
from branchwise_pipelines.recipe.schema import Recipe
from branchwise_pipelines.tables.files import DataFile, list_files
from branchwise_pipelines.tables.hub import hub_splits
from branchwise_pipelines.tables.inputs import Input, Origin, detect_format, keep_labelled_files


def list_inputs(recipe: Recipe) -> list[Input]:
    inputs: list[Input] = []
    for number, source in enumerate(recipe.sources):
        origins: dict[tuple[Split, str], Origin] = {}
        with error_prefix(f"sources.{number}"):
            for question_id, question in source.questions.items():
                if not (question.answer_columns or recipe.has_unanswered_rows):
                    raise InputError(
                        f"say what answers {question_id!r}: `label`, `votes` or `raters`. Or give the recipe "
                        "a `teacher`."
                    )
                if question.takes_options_from_labels and not question.answer_columns:
                    raise InputError(f"{question_id!r} has no labels, so list its options in `criteria`.")
            if source.decisions:
                # It reads the other inputs only later, when the list is complete.
                origins["train", source.decisions] = LoggedDecisions.at(
                    recipe.data_root, source.decisions, inputs, recipe.start_from, recipe.label_map
                )
            elif source.dataset:
                origins = {(split, part.name): part for split, part in hub_splits(source, recipe.data_root)}
            else:
                for split, locations in source.files.items():
                    for location in locations:
                        try:
                            files = list_files(recipe.data_root, location, any_suffix=bool(source.format))
                        except InputError as error:
                            raise InputError(f"{error} Check `files`, or set data_root=FOLDER.") from None
                        if detect_format(files[0], source) == "text" and not recipe.has_unanswered_rows:
                            files = keep_labelled_files(files)
                        origins |= {(split, file.path): file for file in files}
        for (split, _), origin in origins.items():
            is_table = isinstance(origin, DataFile) and detect_format(origin, source) in ("csv", "excel")
            if is_table and not (source.questions or source.function):
                raise InputError(
                    f"{origin.name} is a table. Give its source a `state` and `questions`. If it is a "
                    "review sheet, list it under the recipe's `reviewed`."
                )
            if source.questions and not source.function:
                wanted = Wanted(source.all_columns)
            else:  # a function may read any column, and may make those that the recipe names
                wanted = Wanted(others=True)
            if isinstance(source.rows_at, dict):
                for keys_split, keys in source.rows_at.items():
                    layouts = (source.model_copy(update={"rows_at": key}) for key in keys)
                    inputs += [Input(origin, layout, wanted, number, keys_split) for layout in layouts]
            else:
                inputs.append(Input(origin, source, wanted, number, split))
    return inputs
