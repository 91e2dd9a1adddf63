"""The part of a recipe that says how to ask a row, which is the part that a checkpoint keeps."""

import logging
from collections.abc import Sequence
from typing import Literal, Protocol

from pydantic import BaseModel

from branchwise.formats.yaml import yaml_format
from branchwise.rows.source import Source

RECIPE_FORMAT = yaml_format("the recipe")
ASKING_KEYS = {"files", "dataset", "decisions", "task", "function", "state", "turns", "questions"}

TooLong = Literal["reject", "keep_start", "keep_end", "keep_both_ends"]

logger = logging.getLogger(__name__)


class RowRules(Protocol):
    """A whole recipe, or a `KeptRecipe`."""

    sources: list[Source]
    max_tokens: int | None
    too_long: TooLong
    redact: dict[str, str]


class KeptRecipe(BaseModel):
    """A checkpoint's recipe. By default, rows are requests."""

    name: str = "requests"
    sources: list[Source] = [Source(files={"train": ["requests"]})]
    max_tokens: int | None = None
    too_long: TooLong = "reject"
    redact: dict[str, str] = {}

    @property
    def reads_one_table(self) -> bool:
        """Whether it has one task, whose columns make the requests."""
        tasks = {source.task or self.name for source in self.sources}
        return len(tasks) == 1 and bool(self.sources[0].questions)


def choose_source(sources: Sequence[Source]) -> Source:
    """Returns the one of a task's sources whose columns and questions are used."""
    first, *others = [source for source in sources if not source.decisions] or sources
    if any((s.state, s.turns, s.questions) != (first.state, first.turns, first.questions) for s in others):
        logger.warning(
            "Warning: the task's sources differ, and the first one's columns and questions are used."
        )
    return first
