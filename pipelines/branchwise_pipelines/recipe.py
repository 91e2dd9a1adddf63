"""The recipe's schema. It imports nothing heavy, so a mistake is reported at once."""

import codecs
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from branchwise.contract.content import Content, describe
from branchwise.contract.requests import Choice, Noul, QuestionId, QuestionType, Score
from branchwise.datasets import SPLITS, Split
from branchwise.errors import require_format, suggest
from branchwise.model.spec import DEFAULT_PACK_TOKENS, Readout, Readouts

FORMAT_VERSION = 1
SMALL_BACKBONE = "HuggingFaceTB/SmolLM2-135M-Instruct"

Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, lt=1)]


def _check_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}", name):
        raise ValueError(
            "use up to 100 ASCII letters, digits, dots, - and _, starting with a letter or digit"
        )
    return name


Name = Annotated[str, AfterValidator(_check_name)]


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _knows_every_key(cls, document: Any) -> Any:
        for key in document if isinstance(document, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key {key!r}. {suggest(str(key), cls.model_fields)}")
        return document


class QuestionMapping(Section):
    type: Annotated[QuestionType, BeforeValidator(_lower)]
    label: str
    """The column that holds the answer."""
    instructions: Content | None = None
    criteria: dict[str, Content | None] | list[Content] | None = None
    """As in a request. A Choice may list bare names, or leave them out to take them from the labels."""

    @property
    def takes_options_from_labels(self) -> bool:
        return self.type == "choice" and self.criteria is None

    def question(self) -> Choice | Score | Noul:
        kinds: dict[str, type[Choice | Score | Noul]] = {"choice": Choice, "score": Score, "noul": Noul}
        return kinds[self.type].model_validate(self.model_dump(exclude={"label"}))

    @model_validator(mode="after")
    def _is_a_valid_question(self) -> Self:
        if self.type == "choice" and isinstance(self.criteria, list):
            names = [name for name in self.criteria if isinstance(name, str)]
            if len(set(names)) != len(self.criteria):
                raise ValueError("criteria: list each option's name once, or map names to descriptions")
            self.criteria = dict.fromkeys(names)
        if self.type == "score" and not isinstance(self.criteria, list):
            raise ValueError("criteria: a score needs a list of its levels, lowest first")
        if self.type == "score" and len(set(map(str, self.criteria or ()))) != len(self.criteria or ()):
            raise ValueError("criteria: list each level once")
        if self.type == "noul" and isinstance(self.criteria, dict):
            self.criteria = {side.lower(): text for side, text in self.criteria.items()}
            if unknown := set(self.criteria) - {"true", "false"}:
                raise ValueError(f"criteria: a noul describes `true` and `false`, not {min(unknown)!r}")
        if not self.takes_options_from_labels:
            try:
                self.question()
            except ValidationError as error:
                raise ValueError(describe(error)) from None
        return self


class Source(Section):
    files: dict[Split, str] = Field(min_length=1)
    """Under `data_root`. One bare path means `train`, from which the other splits are then drawn."""
    task: str | None = None
    state: str | None = None
    """The column that holds the state. Without it and `questions`, the files are labelled records."""
    questions: dict[QuestionId, QuestionMapping] = {}
    encoding: str = "utf-8-sig"
    quotes: bool | None = None
    """Whether a double quote in a table opens a quoted field. Needed only where that is ambiguous."""

    @field_validator("files", mode="before")
    @classmethod
    def _bare_path_is_train(cls, files: Any) -> Any:
        if isinstance(files, list):
            raise ValueError("give one path, or a path for each split. For more files, add more sources")
        for split in files if isinstance(files, dict) else ():
            if split not in SPLITS:
                raise ValueError(f"unknown split {split!r}. {suggest(str(split), SPLITS)}")
        return {"train": files} if isinstance(files, str) else files

    @field_validator("encoding")
    @classmethod
    def _is_an_encoding(cls, encoding: str) -> str:
        try:
            "a".encode(encoding)
        except LookupError:
            raise ValueError(f"{encoding!r} is not a text encoding. Try utf-8, cp1252 or utf-16") from None
        return "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding

    @field_validator("state", mode="before")
    @classmethod
    def _is_one_column(cls, state: Any) -> Any:
        if isinstance(state, list | dict):
            raise ValueError("name one column. To use several, join them into one in the file")
        return state

    @model_validator(mode="after")
    def _maps_both_or_neither(self) -> Self:
        if bool(self.state) != bool(self.questions):
            raise ValueError("give both `state` and `questions`, or neither for files of labelled records")
        for question_id, question in self.questions.items():
            if question.label.casefold() == str(self.state).casefold():
                raise ValueError(
                    f"the label of {question_id!r} is the state's own column, which gives it away"
                )
        return self


class Splits(Section):
    """The shares drawn from a source's `train` file for each split that has no file of its own."""

    validation: Share = 0.1
    calibration: Share = 0.1
    test: Share = 0.1

    @model_validator(mode="after")
    def _leaves_some_to_train_on(self) -> Self:
        if self.validation + self.calibration + self.test >= 1:
            raise ValueError("the shares must add up to less than 1")
        return self


class Stage(Section):
    objective: Annotated[Literal["cross_entropy", "rlcd"], BeforeValidator(_lower)] = "cross_entropy"
    epochs: Positive = 1.0
    steps: Count | None = None
    """In a stage, its length in place of `epochs`. Directly under `train`, a cap on the whole run."""
    batch_size: Count = 32
    """Records a step, over all workers."""
    lr: Positive = 5e-4
    warmup: Share = 0.1
    shuffle_options: bool = True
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
    data_root: Path = Path()
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    sources: list[Source] = Field(min_length=1)
    splits: Splits = Splits()
    schema_first_from: Count | None = None
    readouts: RecipeReadouts = RecipeReadouts()
    train: Train = Field(default_factory=Train)

    @field_validator("version")
    @classmethod
    def _is_readable(cls, version: int) -> int:
        require_format(version, FORMAT_VERSION, "the recipe")
        return version
