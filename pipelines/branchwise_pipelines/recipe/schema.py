"""The recipe's schema. It imports nothing heavy, so a mistake is reported at once."""

import os
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from branchwise.artifacts.ref import BaseRef, parse_ref
from branchwise.contract.costs import Costs
from branchwise.contract.schema import AnyCase, Chance, Count, Name, OneOrMore, Pattern, Section, Share
from branchwise.errors import suggest
from branchwise.formats.yaml import Versioned, yaml_format
from branchwise.model.spec import Readout, Readouts
from branchwise_pipelines.recipe.source import Source
from branchwise_pipelines.recipe.training import Train

RECIPE_FORMAT = yaml_format("the recipe")
SMALL_BACKBONE = "HuggingFaceTB/SmolLM2-135M-Instruct"

HeldOut = Literal["validation", "calibration", "test"]
TooLong = Literal["reject", "keep_start", "keep_end", "keep_both_ends"]


class Splits(Section):
    """The shares are drawn from a source's `train` rows, for each split that nothing else fills."""

    validation: Share = 0.1
    calibration: Share = 0.1
    test: Share = 0.1
    from_time: dict[HeldOut, datetime] = {}
    held_out_tasks: OneOrMore | None = None

    @field_validator("from_time", mode="before")
    @classmethod
    def _are_iso_dates(cls, cuts: Any) -> Any:
        try:
            return {split: datetime.fromisoformat(str(time)) for split, time in cuts.items()}
        except (AttributeError, ValueError):
            raise ValueError("give each split's first day, as in {test: 2025-03-31}") from None

    @field_validator("from_time")
    @classmethod
    def _latest_first(cls, cuts: dict[HeldOut, datetime]) -> dict[HeldOut, datetime]:
        zoned = {split: time if time.tzinfo else time.replace(tzinfo=UTC) for split, time in cuts.items()}
        if len(set(zoned.values())) < len(zoned):
            raise ValueError("two splits cannot start at the same time")
        return dict(sorted(zoned.items(), key=lambda cut: cut[1], reverse=True))

    @model_validator(mode="after")
    def _leaves_some_to_train_on(self) -> Self:
        if self.validation + self.calibration + self.test >= 1:
            raise ValueError("the shares must add up to less than 1")
        return self


class RecipeReadouts(Section):
    choice: Readout = Readouts().choice
    score: Readout = Readouts().score
    noul: Readout = Readouts().noul
    set_attention: bool = True
    """Only for a Choice read from leaves."""


class Recipe(Versioned):
    stored_as = RECIPE_FORMAT

    name: Name
    """Of the registered model and the MLflow experiment."""
    backbone: str = SMALL_BACKBONE
    start_from: Annotated[str, Field(min_length=1)] | None = None
    replay: Share = 0
    replay_from: OneOrMore | None = None
    promote_to: str | None = None
    data_root: str = "."
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    sources: list[Source] = Field(min_length=1)
    splits: Splits = Splits()
    tolerated_rejects: Chance = 0.01
    max_tokens: Count | None = None
    too_long: Annotated[TooLong, AnyCase] = "reject"
    redact: dict[Name, Pattern] = {}
    schema_first_from: Count | None = None
    readouts: RecipeReadouts = RecipeReadouts()
    canonical_order: bool = True
    costs: dict[str, Costs | None] = {}
    train: Train = Field(default_factory=Train)

    @field_validator("data_root", mode="before")
    @classmethod
    def _is_text(cls, root: Any) -> Any:
        return os.fspath(root) if isinstance(root, os.PathLike) else root

    @model_validator(mode="after")
    def _sources_agree(self) -> Self:
        if len({source.share is None for source in self.sources}) > 1:
            raise ValueError("give every source a `share`, or none")
        # Labelled records name their own tasks, so theirs are checked once they have been read.
        tasks = [self.task_of(source) for source in self.sources]
        for task in self.splits.held_out_tasks or ():
            if task not in tasks and all(source.questions for source in self.sources):
                raise ValueError(
                    f"splits.held_out_tasks: no source has the task {task!r}. {suggest(task, tasks)}"
                )
        if self.splits.from_time and all(source.questions and not source.time for source in self.sources):
            raise ValueError("splits.from_time needs a source that names its `time` column")
        return self

    @model_validator(mode="after")
    def _replays_a_model(self) -> Self:
        if self.replay and not self.start_from:
            raise ValueError("`replay` needs `start_from`, the model whose data it replays")
        if self.replay_from and not self.replay:
            raise ValueError("`replay_from` needs `replay`, the share of each batch that it fills")
        if self.start_from and isinstance(parse_ref(self.start_from), BaseRef):
            raise ValueError("`start_from` takes a trained model. Name an untrained one in `backbone`")
        return self

    def task_of(self, source: Source) -> str:
        return source.task or self.name
