"""The recipe's schema. It imports nothing heavy, so a mistake is reported at once."""

import os
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from branchwise.errors import require_format, suggest
from branchwise.model.spec import DEFAULT_PACK_TOKENS, Readout, Readouts
from branchwise_pipelines.section import (
    AnyCase,
    Chance,
    Count,
    Name,
    OneOrMore,
    Pattern,
    Positive,
    Section,
    Share,
)
from branchwise_pipelines.source import Source

FORMAT_VERSION = 1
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


class Augment(Section):
    """Each is the chance that it happens to a question, or for `filler` to a record, at each step."""

    irrelevant_option: Chance = 0
    irrelevant_names: OneOrMore | None = None
    none_right: Chance = 0
    none_wrong: Chance = 0
    drop_questions: Chance = 0
    filler: Chance = 0
    filler_tokens: Count = 1000

    @model_validator(mode="after")
    def _adds_one_option_at_most(self) -> Self:
        if self.irrelevant_option + self.none_right + self.none_wrong > 1 + 1e-9:
            raise ValueError("irrelevant_option, none_right and none_wrong must add up to 1 or less")
        return self


class Stage(Section):
    objective: Annotated[Literal["cross_entropy", "rlcd"], AnyCase] = "cross_entropy"
    epochs: Positive = 1.0
    steps: Count | None = None
    """In a stage, its length in place of `epochs`. Directly under `train`, a cap on the whole run."""
    batch_size: Count = 32
    """Records a step, over all workers."""
    lr: Positive = 5e-4
    warmup: Share = 0.1
    shuffle_options: bool = True
    augment: Augment = Augment()
    noise_draws: Annotated[int, Field(ge=2)] = 4
    sigma_start: Positive = 0.4
    sigma_end: Positive = 0.1
    cross_entropy_weight: Annotated[float, Field(ge=0)] = 1.0
    """The cross-entropy term that an RLCD stage keeps."""


class Train(Stage):
    """The run's own settings, and the defaults for its stages."""

    stages: list[Stage] = Field(default=[Stage()], min_length=1)
    workers: Count | None = None
    zero: Annotated[int, Field(ge=0, le=3)] = 2
    pack_tokens: Count = DEFAULT_PACK_TOKENS
    lora_rank: Count = 16
    lora_alpha: Positive = 32.0
    weight_decay: Annotated[float, Field(ge=0)] = 0.01
    clip: Positive = 1.0

    @model_validator(mode="after")
    def _stages_inherit(self) -> Self:
        defaults = self.model_dump(include=set(Stage.model_fields) - {"steps"})
        self.stages = [Stage(**defaults | stage.model_dump(exclude_unset=True)) for stage in self.stages]
        return self


class RecipeReadouts(Section):
    choice: Readout = Readouts().choice
    score: Readout = Readouts().score
    noul: Readout = Readouts().noul


class Recipe(Section):
    version: int = FORMAT_VERSION
    name: Name
    """Of the registered model and the MLflow experiment."""
    backbone: str = SMALL_BACKBONE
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
    train: Train = Field(default_factory=Train)

    @field_validator("version")
    @classmethod
    def _is_readable(cls, version: int) -> int:
        require_format(version, FORMAT_VERSION, "the recipe")
        return version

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

    def task_of(self, source: Source) -> str:
        return source.task or self.name
