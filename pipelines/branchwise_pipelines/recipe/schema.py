"""The recipe's schema. It imports nothing heavy, so a mistake is reported at once."""

import os
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from branchwise.artifacts.ref import BaseRef, parse_ref
from branchwise.contract.costs import Costs
from branchwise.contract.promises import Promises
from branchwise.contract.schema import (
    MAY_BE_ONE,
    AnyCase,
    Chance,
    Count,
    Name,
    OneOrMore,
    Pattern,
    Section,
    Share,
)
from branchwise.errors import InputError, suggest
from branchwise.formats.manifest import GuardWarning, Manifest
from branchwise.formats.yaml import Versioned
from branchwise.model.family import get_traits
from branchwise.model.spec import EncoderLayout, ModelSpec, Readout, Readouts
from branchwise.rows.recipe import RECIPE_FORMAT, TooLong
from branchwise.rows.source import Source
from branchwise_pipelines.recipe.teaching import SMALL_ENCODER, Escalate, OffTopic, ReviewSheet, Teacher
from branchwise_pipelines.recipe.training import Train

SMALL_BACKBONE = "HuggingFaceTB/SmolLM2-135M-Instruct"
MULTILINGUAL_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"

# Keys that came after data sets and scoring jobs were first stored. A stored digest must not see them.
LATER_KEYS = dict.fromkeys(
    ("layout", "layers", "prefixes", "guard", "baseline", "teacher", "reviewed", "off_topic", "escalate"),
    True,
) | {"promises": True}
FALLBACK_SHARE = 0.15
MIN_TRAINING_SHARE = 0.3

HeldOut = Literal["validation", "calibration", "test"]


class Splits(Section):
    """How records are split. A split that nothing else fills draws its share from the `train` rows."""

    validation: Share = 0.1
    """The share of records that pick the best weights, and that the gate judges on. A hash of the `group`, or
    else of the state, picks them. The three shares must add up to less than 1."""
    calibration: Share = 0.1
    """The share of records used for fitting the temperature."""
    test: Share = 0.1
    """The share of records used for the figures that `run` prints."""
    cross_validate: bool = False
    """Whether the `calibration` share goes to `train` instead, if the only stage is an exact fit of a new
    encoder, or of a chat model or a published one. Cross-validation then stands in for each empty split. Any
    other run keeps the shares, and if `validation` and `calibration` are both 0, it gives 0.15 to each split
    that has no share. If only `calibration` is 0, that gets the share of `validation`."""
    stratify: bool = False
    """Whether each answer's records are divided in these shares, with at least one in `train`. A record's
    split then depends on the other rows, so adding rows may move it."""
    from_time: dict[HeldOut, datetime] = {}
    """The date on which each split starts, as in `{validation: 2025-09-01, test: 2025-11-01}`. In a source
    with a `time`, each runs to the next one's date and takes no share. A time with no offset is UTC."""
    held_out_tasks: OneOrMore | None = None
    """Tasks that go to `test` whole, so that the model is tested on tasks that it never trained on."""

    @field_validator("from_time", mode="before")
    @classmethod
    def _are_iso_dates(cls, starts: Any) -> Any:
        try:
            return {split: datetime.fromisoformat(str(time)) for split, time in starts.items()}
        except (AttributeError, ValueError):
            raise ValueError("give each split's first day, as in {test: 2025-03-31}") from None

    @field_validator("from_time")
    @classmethod
    def _latest_first(cls, starts: dict[HeldOut, datetime]) -> dict[HeldOut, datetime]:
        zoned = {split: time if time.tzinfo else time.replace(tzinfo=UTC) for split, time in starts.items()}
        if len(set(zoned.values())) < len(zoned):
            raise ValueError("two splits cannot start at the same time")
        return dict(sorted(zoned.items(), key=lambda start: start[1], reverse=True))

    @model_validator(mode="after")
    def _leaves_training_rows(self) -> Self:
        if self.validation + self.calibration + self.test >= 1:
            raise ValueError("the shares must add up to less than 1")
        return self


class RecipeReadouts(Section):
    """How the answer to each type of question is read from the backbone."""

    choice: Readout = Readouts().choice
    """How a Choice is read. `pointer` lists all options in one path, where they can affect each other. `leaf`
    gives each option a path of its own."""
    score: Readout = Readouts().score
    """How a Score's levels are read: `pointer` or `leaf`."""
    noul: Readout = Readouts().noul
    """How a Noul is read: `pointer` or `leaf`."""
    set_attention: bool = True
    """Whether the options of a Choice that is read from leaves meet in one attention layer of the head.
    Options that make sense only beside each other need it."""


class Prefixes(Section):
    """The prompts of a sentence encoder."""

    state: str = ""
    """The text before a state, such as `"query: "`."""
    option: str = ""
    """The text before an option, such as `"passage: "`."""


class RecipePromises(Promises):
    """What the actions must hold to on new traffic, and the rows that prove it."""

    share: Share = 0.25
    """`splits.calibration` is raised to this. Two thirds of that split prove the promises, or all of it if
    cross-validation gives the temperature."""


class Recipe(Versioned):
    """Which files to read, which questions their columns answer, and how to train."""

    stored_as = RECIPE_FORMAT

    name: Name
    """The name of the registered model and of the MLflow experiment. It has up to 100 ASCII letters, digits,
    dots, `-` and `_`, and starts with a letter or digit."""
    backbone: str = SMALL_BACKBONE
    """The causal language model or the encoder to build on: a hub id, `HUB_ID@REVISION`, or a folder or its
    URI. A folder is relative to the recipe's folder, or in an override to the working directory."""
    layout: Annotated[EncoderLayout, AnyCase] | None = None
    """How an encoder reads a request. `apart`, the default, encodes the state once for all questions. `joint`
    reads it anew together with each question. `pair` reads it with each option, and is the default for a
    reranker or an entailment model."""
    layers: Count | None = None
    """How many of the backbone's layers to train and serve, counted from the first. Fewer are faster, and
    usually less accurate. Left out, they are all of them, or those of `start_from`."""
    prefixes: Prefixes | None = None
    """What an `apart` encoder reads before each text, where it was trained with prompts that its files do not
    name. With `start_from`, they are that model's."""
    start_from: Annotated[str, Field(min_length=1)] | None = None
    """A model to go on from: `models:/tickets@champion`, a version, `chat:HUB_ID`, `hub:HUB_ID` or a folder.
    The backbone, layout and readouts are that model's, and a recipe that names others is refused. A folder is
    relative to the recipe's folder, or in an override to the working directory."""
    replay: Share = 0
    """The share of each batch that is filled from the train splits of `start_from` and its ancestors, apart
    from states that this recipe holds out. An epoch is still one pass over the new records."""
    replay_from: OneOrMore | None = None
    """The folders of the old data sets that `replay` reads, where they are not in the storage."""
    promote_to: str | None = None
    """An alias that `run` gives the new version if the default promotion policy passes it. The exit status is
    0 either way."""
    data_root: str = "."
    """The folder or URI that each source's `files` are relative to. It is itself relative to the recipe's
    folder, or in an override to the working directory."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Fixes the initial weights, the batches, the augmentation and RLCD's noise."""
    sources: list[Source] = Field(min_length=1)
    """The files to read, and the questions that their columns answer. List at least one source."""
    label_map: dict[str, dict[str, str]] = Field(default={}, exclude_if=lambda changes: not changes)
    """A Choice's renamed and merged options, by question id, as in `product: {mortgage: home loan}`. It holds
    for every source, and so for labelled records and logs too. The version keeps it, and answers callers who
    send the old names."""
    teacher: Teacher | None = None
    """A model, or the URL of an endpoint, that answers each question for which a row has no label."""
    reviewed: Annotated[list[ReviewSheet], MAY_BE_ONE] = []
    """Filled-in sheets from `branchwise review`. Their answers replace those of the same states in `sources`,
    and a later sheet overrules an earlier one. With no teacher, rows that still have no answer are left
    out."""
    splits: Splits = Splits()
    """How records are divided among `train`, `validation`, `calibration` and `test`."""
    tolerated_rejects: Chance = 0.01
    """The share of a source's rows that may be bad. Above it, the command stops before any training. Bad rows
    are listed in `rejects.jsonl`, each with its file, line and reason."""
    max_tokens: Count | None = None
    """The most tokens that a state and its longest question may take together. Left out, it is the model's
    limit, which it cannot raise."""
    too_long: Annotated[TooLong, AnyCase] = "reject"
    """What happens to a state that does not fit in `max_tokens`: `reject` makes it a bad row, and
    `keep_start`, `keep_end` and `keep_both_ends` truncate it. A list loses whole turns, and an object is
    truncated in its longest fields."""
    redact: dict[Name, Pattern] = {}
    """Regular expressions by name, in the syntax of Python's `regex` package. Each match becomes its name, as
    `[EMAIL]`, in states, questions, slices and the reasons for rejects, before any is stored. A group that
    matches is stored as a hash. The model redacts every request in the same way. Left out, the patterns are
    those of `start_from`."""
    schema_first_from: Count | None = None
    """Pointer questions with this many options or more go before the state, so that a fixed menu is computed
    once for many records. The price is that the options cannot see the state. Left out, the state always goes
    first. An encoder ignores it."""
    readouts: RecipeReadouts = RecipeReadouts()
    """How the answer to each type of question is read from a causal backbone. An encoder ignores it."""
    canonical_order: bool = True
    """Whether the model sorts a Choice's options by name first, so that the caller's order changes nothing.
    With `start_from`, the parent's setting is kept unless the recipe gives one."""
    costs: dict[str, Costs | None] = {}
    """What mistakes cost, by question id, as in `refund: {false_alarm: 1, miss: 9}`. Answers then carry the
    cheapest action as `x_action`. A model inherits the costs of `start_from`, and `null` removes a
    question's."""
    promises: RecipePromises | None = Field(default=None, exclude_if=lambda promises: promises is None)
    """Error rates, recalls and precisions to hold on new traffic, as in `{error_rate: 0.02}`. They take the
    place of a question's costs. A model inherits those of `start_from`, and `null` removes them."""
    guard: Annotated[list[Annotated[GuardWarning, AnyCase]] | None, MAY_BE_ONE] = None
    """The warnings that the guard may give about a state, of `script`, `novelty`, `length` and
    `off_topic`. Left out, they are all four, or those of `start_from`. For a multilingual encoder,
    `[length, off_topic]` lets other languages through."""
    off_topic: OffTopic = OffTopic()
    """How the guard tells that a state is off-topic."""
    escalate: Escalate | None = None
    """A larger model that answers what this one should not. A model inherits that of `start_from`, and `null`
    removes it."""
    baseline: Annotated[str, Field(min_length=1)] | None = SMALL_ENCODER
    """The frozen encoder on which `run` fits a logistic regression for each fixed question, to show beside
    the model's own accuracy. `null` turns that off."""
    train: Train = Field(default_factory=Train)
    """How to train: the run's own settings, and its stages."""

    @field_validator("data_root", mode="before")
    @classmethod
    def _is_text(cls, root: Any) -> Any:
        return os.fspath(root) if isinstance(root, os.PathLike) else root

    @field_validator("baseline", mode="before")
    @classmethod
    def _names_an_encoder(cls, encoder: Any) -> Any:
        if str(encoder).lower() in ("true", "false", "yes", "no", "on", "off") or encoder == "none":
            raise ValueError("name an encoder, or give null for no baseline")
        return encoder

    @model_validator(mode="after")
    def _sources_agree(self) -> Self:
        if len({source.share is None for source in self.sources}) > 1:
            raise ValueError("give every source a `share`, or none")
        # Labelled records name their own tasks, so theirs are checked once they have been read.
        tasks = [self.name_task(source) for source in self.sources]
        for task in self.splits.held_out_tasks or ():
            if task not in tasks and all(source.questions for source in self.sources):
                raise ValueError(
                    f"splits.held_out_tasks: no source has the task {task!r}. {suggest(task, tasks)}"
                )
        if self.splits.from_time and all(source.questions and not source.time for source in self.sources):
            raise ValueError("splits.from_time needs a source that names its `time` column")
        if self.splits.stratify and any(source.sample for source in self.sources):
            raise ValueError("splits.stratify cannot keep every answer in a `sample`. Leave one of them out")
        return self

    @model_validator(mode="after")
    def _replays_a_model(self) -> Self:
        if self.replay and not self.start_from:
            raise ValueError("`replay` needs `start_from`, the model whose data it replays")
        anchors = [source.anchor for source in self.sources]
        if any(anchors) and not self.start_from:
            raise ValueError("a source's `anchor` needs `start_from`, the model to stay near")
        if all(anchors):
            raise ValueError("every source is an `anchor`, so there is nothing to learn")
        if self.replay_from and not self.replay:
            raise ValueError("`replay_from` needs `replay`, the share of each batch that it fills")
        if self.start_from and isinstance(parse_ref(self.start_from), BaseRef):
            raise ValueError("`start_from` takes a trained model. Name an untrained one in `backbone`")
        return self

    def for_model(self, spec: ModelSpec) -> Self:
        """Returns it with the defaults that depend on the model filled in."""
        recipe = self.model_copy(deep=True)
        if spec.redact and "redact" not in self.model_fields_set:
            recipe.redact = spec.redact
        if get_traits(spec).embeds_states:
            if any(source.anchor for source in self.sources):
                raise InputError(
                    "`anchor` is not for an `apart` encoder, which keeps weights by question. Use `replay`."
                )
            for stage in recipe.train.stages:
                stage.tune_the_head_by_default()
        splits = recipe.splits
        # Before ingest the questions are unknown, so they must not decide the splits.
        if splits.cross_validate and recipe.can_cross_validate(spec.model_copy(update={"questions": None})):
            splits.calibration = 0
        elif splits.cross_validate and not (splits.validation or splits.calibration) and splits.test < 0.5:
            splits.validation = splits.calibration = FALLBACK_SHARE
            splits.test = splits.test or FALLBACK_SHARE
        elif splits.cross_validate and not splits.calibration and 2 * splits.validation + splits.test < 1:
            splits.calibration = splits.validation
        return recipe.with_rows_for_promises(bool(self.promises))

    def keeps_promises_of(self, parent: Manifest) -> bool:
        is_removed = self.promises is None and "promises" in self.model_fields_set
        return not is_removed and any(
            each.promises and each.name not in self.costs for each in parent.policies
        )

    def with_rows_for_promises(self, has_promises: bool) -> Self:
        """Returns it with a calibration split that is large enough to prove them too."""
        if not has_promises:
            return self
        splits = self.splits
        most = round(1 - MIN_TRAINING_SHARE - splits.validation - splits.test, 9)
        share = max(splits.calibration, min((self.promises or RecipePromises()).share, most))
        return self.model_copy(update={"splits": splits.model_copy(update={"calibration": share})})

    def can_cross_validate(self, spec: ModelSpec) -> bool:
        """Whether its training is one exact fit, which is cheap enough to repeat without each fold."""
        stages = self.train.stages
        starts_anew = not self.start_from or spec.probes is not None
        is_plain = starts_anew and not self.escalate  # its threshold is fitted on the calibration split
        return is_plain and len(stages) == 1 and stages[0].is_solved_exactly(spec)

    @property
    def has_unanswered_rows(self) -> bool:
        """Whether a row may lack its labels, since a teacher or a review sheet may give them."""
        return bool(self.teacher or self.reviewed)

    def name_task(self, source: Source) -> str:
        """Returns the name under which metrics report a source."""
        return source.task or self.name
