"""The recipe's schema for `train` and its stages."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from branchwise.contract.schema import AnyCase, Chance, Count, OneOrMore, Positive, Section, Share
from branchwise.model.spec import DEFAULT_PACK_TOKENS, Precision
from branchwise_pipelines.recipe.functions import FunctionName

Tune = Literal["head", "lora", "full"]
Objective = Literal["cross_entropy", "brier", "ranked", "rlcd", "paired", "feedback", "reward"]
Weight = Annotated[float, Field(ge=0)]

_DEFAULTS_BY_TUNE: dict[Tune, dict[str, Any]] = {
    "head": {"shuffle_options": False},  # so that the backbone reads each record once
    "lora": {},
    "full": {"lr": 2e-5},
}
_READ_ONLY_BY: dict[str, tuple[Objective, ...]] = {
    **dict.fromkeys(("noise_draws", "sigma_start", "sigma_end"), ("rlcd", "reward")),
    **dict.fromkeys(("propensity_clip", "anchor_weight"), ("feedback",)),
    "paired_draws": ("paired",),
}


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
    tune: Annotated[Tune, AnyCase] = "lora"
    objective: Annotated[Objective, AnyCase] = "cross_entropy"
    epochs: Positive = 1.0
    steps: Count | None = None
    """In a stage, its length in place of `epochs`. Directly under `train`, a cap on the whole run."""
    batch_size: Count = 32
    """Records a step, over all workers."""
    lr: Positive = 5e-4
    head_lr: Positive | None = None
    warmup: Share = 0.1
    decay: Annotated[Literal["linear", "cosine", "none"], AnyCase] = "linear"
    shuffle_options: bool = True
    augment: Augment = Augment()

    validate_every: Count | None = None
    patience: Count | None = None
    keep: Annotated[Literal["best", "last"], AnyCase] = "best"

    cross_entropy_weight: Weight | None = None
    """The cross-entropy term beside another objective. None is 1 for `rlcd`, and otherwise 0."""
    permutation_weight: Weight = 0
    permutation_share: Chance = 0.3
    td_lambda: Chance = 1.0
    noise_draws: Annotated[int, Field(ge=2, le=1024)] = 4
    sigma_start: Positive = 0.4
    sigma_end: Positive = 0.1
    paired_draws: Annotated[int, Field(ge=2, le=1024)] = 32
    propensity_clip: Annotated[float, Field(ge=1)] = 10.0
    anchor_weight: Weight = 0.1
    reward: FunctionName | None = None


class Train(Stage):
    """The run's own settings, and the defaults for its stages."""

    stages: list[Stage] = Field(default=[Stage()], min_length=1)
    workers: Count | None = None
    zero: Annotated[int, Field(ge=0, le=3)] = 2
    precision: Annotated[Precision, AnyCase] = "auto"
    offload: Annotated[Literal["none", "optimizer", "all"], AnyCase] = "none"
    gradient_checkpointing: bool | None = None
    """None turns it on where the run would not fit without."""
    pack_tokens: Count = DEFAULT_PACK_TOKENS
    lora_rank: Count = 16
    lora_alpha: Positive = 32.0
    weight_decay: Weight = 0.01
    clip: Positive = 1.0
    validation_records: Count = 256
    checkpoint_every: Count | None = None
    restarts: Annotated[int, Field(ge=0)] = 3
    wait_minutes: Positive = 30

    @model_validator(mode="after")
    def _stages_inherit(self) -> Self:
        shared = self.model_dump(include=set(Stage.model_fields) - {"steps"}, exclude_unset=True)
        given = [shared | stage.model_dump(exclude_unset=True) for stage in self.stages]
        self.stages = [Stage(**_DEFAULTS_BY_TUNE[keys.get("tune", "lora")] | keys) for keys in given]
        return self

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        rewarded = [stage for stage in self.stages if stage.objective == "reward"]
        if not all(stage.reward for stage in rewarded):
            raise ValueError("`objective: reward` needs `reward: FILE.py:NAME`, the function that gives it")
        if not rewarded and any(stage.reward for stage in self.stages):
            raise ValueError("`reward` is used only by a stage with `objective: reward`")
        if self.zero < (needed := {"none": 0, "optimizer": 1, "all": 3}[self.offload]):
            raise ValueError(f"`offload: {self.offload}` needs `zero` to be at least {needed}")
        return self

    def idle_keys(self) -> dict[str, tuple[Objective, ...]]:
        """Those that are changed from their defaults to no effect, each with the objectives that read it."""
        idle = {}
        for key, readers in _READ_ONLY_BY.items():
            default = Stage.model_fields[key].default
            objectives = {stage.objective for stage in self.stages if getattr(stage, key) != default}
            if objectives and objectives.isdisjoint(readers):
                idle[key] = readers
        return idle
