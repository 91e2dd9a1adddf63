"""The recipe's schema for `train` and its stages."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from branchwise.contract.schema import AnyCase, Chance, Count, OneOrMore, Positive, Section, Share
from branchwise.model.family import get_traits
from branchwise.model.spec import DEFAULT_PACK_TOKENS, ModelSpec, TrainingPrecision
from branchwise.rows.source import FunctionName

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
    "reward_arrays": ("reward",),
}


class Augment(Section):
    """Random changes to the training records, each with its chance at every step."""

    irrelevant_option: Chance = 0
    """The chance that a Choice gains a wrong option about something else. This, `none_right` and `none_wrong`
    must add up to 1 or less."""
    irrelevant_names: OneOrMore | None = None
    """The names that `irrelevant_option` draws from, in place of the built-in ones, such as "beekeeping"."""
    none_right: Chance = 0
    """The chance that a Choice gains "none of the above", in one of several wordings, and loses its right
    option."""
    none_wrong: Chance = 0
    """The chance that a Choice gains "none of the above" and keeps its right option."""
    drop_questions: Chance = 0
    """The chance that a question is left out. A record always keeps one."""
    filler: Chance = 0
    """The chance that a record's state is buried at a random depth in meaningless sentences. A conversation
    gets no filler."""
    filler_tokens: Count = 1000
    """The most tokens that `filler` adds to a state."""

    @model_validator(mode="after")
    def _adds_one_option_at_most(self) -> Self:
        if self.irrelevant_option + self.none_right + self.none_wrong > 1 + 1e-9:
            raise ValueError("irrelevant_option, none_right and none_wrong must add up to 1 or less")
        return self


class Stage(Section):
    """One stage of training. Each key may also stand directly under `train`, as the stages' default."""

    tune: Annotated[Tune, AnyCase] = "lora"
    """What is trained; left out, `head` for an `apart` encoder, and otherwise `lora`. `head` is the head
    alone, `lora` adds an adapter on every projection of every layer, and `full` trains the head and the
    backbone. An adapter that is there already goes on at its own rank under `lora`, and stays as it is under
    `full`. With `cross_entropy` and no `augment` or `td_lambda`, a `head` stage is fitted exactly in one
    step, and needs no length or rate. That takes an `apart` encoder with fixed questions, or a causal `chat:`
    or `hub:` model with fixed menus."""
    objective: Annotated[Objective, AnyCase] = "cross_entropy"
    """The loss that the stage trains on. `cross_entropy`, `brier`, `ranked`, `rlcd` and `paired` are proper:
    they are best served by the true probabilities. `feedback` learns from logged actions, and `reward` from
    your own function."""
    epochs: Positive = 1.0
    """The stage's length, in passes over the training records. It may be a fraction."""
    steps: Count | None = None
    """In a stage, its length in place of `epochs`. Directly under `train`, a cap on the whole run, under
    which every stage shrinks in proportion. With more stages than steps, the last ones shrink to nothing."""
    batch_size: Count = 32
    """The number of records in a step, over all workers."""
    lr: Positive = 5e-4
    """The peak learning rate. Left out, a `full` stage takes 2e-5 instead. A rate set in `train` holds for a
    `full` stage too."""
    head_lr: Positive | None = None
    """The head's own peak learning rate. Left out, it is `lr`."""
    warmup: Share = 0.1
    """The share of the stage that the learning rate spends rising to its peak."""
    decay: Annotated[Literal["linear", "cosine", "none"], AnyCase] = "linear"
    """How the learning rate falls after its peak: `linear`, `cosine` or `none`."""
    shuffle_options: bool = True
    """Whether each Choice's options get a new order at each step. Left out, a `head` stage does not shuffle,
    so that the backbone reads each record once."""
    augment: Augment = Augment()
    """Random changes to the records, drawn anew at each step. A stage's own replaces the one in `train`."""

    validate_every: Count | None = None
    """The number of steps between validations; a stage also validates at its end. Left out, it validates five
    times, or twenty with `patience`, but less often where that would cost over a quarter of the training."""
    patience: Count | None = None
    """The stage stops after this many validations in a row with no new best, and the next stage begins."""
    keep: Annotated[Literal["best", "last"], AnyCase] = "best"
    """The weights that the stage hands on. `best` takes those with the lowest `validation.loss`, or in a
    `feedback` or `reward` stage the highest `validation.reward`. `last` takes the last ones, whatever they
    score."""

    cross_entropy_weight: Weight | None = None
    """The weight of a cross-entropy term beside any other objective. Left out, there is none."""
    permutation_weight: Weight = 0
    """The weight of a penalty on answers that change with the order of the options. It multiplies the
    symmetric KL between the two answers to a question that `permutation_share` asks twice."""
    permutation_share: Chance = 0.3
    """The share of records that ask each pointer Choice of three or more options again in another order. It
    matters only with a `permutation_weight`, which `readouts.choice: leaf` does not allow."""
    td_lambda: Chance = 1.0
    """In a `conversation`, each prefix aims at this times the next prefix's target, plus the rest times the
    model's own answer there. So 1 gives every prefix the outcome, and 0 gives each only the next turn's
    opinion. It works with any of the proper objectives."""
    noise_draws: Annotated[int, Field(ge=2, le=1024)] | None = None
    """For `rlcd` and `reward`, the number of noisy draws for each question, from 2 to 1,024. Their mean
    reward is the baseline. Left out, it is one more than the question's options and at least 64, or 16 for a
    `reward` without `reward_arrays`. The gradient is far less noisy with more draws than options."""
    sigma_start: Positive = 0.4
    """For `rlcd` and `reward`, the size of the Gaussian noise on the logits at the stage's start."""
    sigma_end: Positive = 0.1
    """For `rlcd` and `reward`, the size of the Gaussian noise on the logits at the stage's end."""
    paired_draws: Annotated[int, Field(ge=2, le=1024)] = 32
    """For `paired`, the number of answers drawn for each question, from 2 to 1,024."""
    propensity_clip: Annotated[float, Field(ge=1)] = 10.0
    """For `feedback`, the cap on a logged action's weight, which is the model's probability for it over its
    propensity. It is at least 1."""
    anchor_weight: Weight = 0.1
    """For `feedback`, the weight of the KL from the model at the stage's start, which holds the other answers
    in place."""
    reward: FunctionName | None = None
    """For `objective: reward`, your own function, as `FILE.py:NAME` or `MODULE:NAME`. It takes
    `probabilities`, `question` and `record`, and returns a finite number, always the same for the same
    arguments."""
    reward_arrays: bool = False
    """Whether `reward` takes all of a question's draws in one call, which makes many draws cheap. Its
    `probabilities` is then a NumPy array with a row for each draw and a column for each of
    `question["outcomes"]`, and it returns a number for each row."""

    def tune_the_head_by_default(self) -> None:
        if "tune" not in self.model_fields_set:
            for key, value in {"tune": "head", **_DEFAULTS_BY_TUNE["head"]}.items():
                if key not in self.model_fields_set:
                    setattr(self, key, value)

    def is_solved_exactly(self, spec: ModelSpec) -> bool:
        """Whether the stage is one fit to convergence, which needs a linear head and fixed records."""
        is_plain = self.objective == "cross_entropy" and self.td_lambda == 1 and self.augment == Augment()
        traits, known = get_traits(spec), spec.questions or ()
        if spec.probes is not None:
            is_linear = not any("criteria" in each.varies and not each.is_wildcard for each in known)
        else:
            is_linear = traits.embeds_states and not any(each.varies for each in known)
        return self.tune == "head" and is_plain and is_linear

    def fits_probes(self, spec: ModelSpec) -> bool:
        return spec.probes is not None and self.is_solved_exactly(spec)


class Train(Stage):
    """The run's own settings, and the defaults for its stages."""

    stages: list[Stage] = Field(default=[Stage()], min_length=1)
    """The stages, which run in order and take their defaults from the keys directly under `train`. Each
    starts from the weights that the one before kept, with a new optimizer."""
    workers: Count | None = None
    """The number of training processes; left out, one for each GPU, or else 2, or 1 where every stage is
    fitted exactly. Each gets the same number of packs a step, of near-equal cost, and a GPU's worker also
    gets its share of the node's cores. It cannot change when a run is resumed."""
    zero: Annotated[int, Field(ge=0, le=3)] = 2
    """DeepSpeed's ZeRO stage. 0 splits nothing among the workers, 1 splits the optimizer, 2 the gradients
    too, and 3 the weights too, as they are loaded. 3 is the slowest, so use it only where the backbone does
    not fit otherwise."""
    precision: Annotated[TrainingPrecision, AnyCase] = "auto"
    """`fp32`, `bf16`, or `auto`, which is `bf16` on a GPU that has it and otherwise `fp32`. In bf16 the
    optimizer keeps fp32 copies, and losses are in fp32. On most CPUs bf16 is several times slower."""
    offload: Annotated[Literal["none", "optimizer", "all"], AnyCase] = "none"
    """What moves from the GPU to host memory. `optimizer` moves the optimizer's state, which takes 16 bytes a
    trained weight (20 while a run resumes), and needs a `zero` of at least 1. `all` moves the weights too,
    and needs `zero: 3`."""
    gradient_checkpointing: bool | None = None
    """Whether each layer is recomputed in the backward pass, to save memory. Left out, it is on if a worker's
    estimated memory is over 90% of what it has."""
    pack_tokens: Count = DEFAULT_PACK_TOKENS
    """The token budget of one forward pass. A longer record goes alone."""
    lora_rank: Count = 16
    """The rank of a new adapter. An adapter that is there already keeps its own."""
    lora_alpha: Positive = 32.0
    """The alpha of a new adapter, whose output is scaled by alpha over rank."""
    weight_decay: Weight = 0.01
    """AdamW's weight decay."""
    clip: Positive = 1.0
    """The limit to which the gradient's norm is clipped."""
    validation_records: Count = 256
    """The size of the fixed sample of the validation split that is validated on during training."""
    checkpoint_every: Count | None = None
    """The number of steps between saves of the training state, which is also saved at every validation. Left
    out, it is saved every 30 seconds, or less often where that would take over 5% of the time."""
    restarts: Annotated[int, Field(ge=0)] = 3
    """How many times in a row lost workers are replaced with no new save in between."""
    wait_minutes: Positive = 30
    """How long to wait for a cluster to start the workers."""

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
        needed = {"none": 0, "optimizer": 1, "all": 3}[self.offload]
        if self.zero < needed:
            raise ValueError(f"`offload: {self.offload}` needs `zero` to be at least {needed}")
        return self

    def is_only_a_fit(self, spec: ModelSpec) -> bool:
        return all(stage.is_solved_exactly(spec) for stage in self.stages)

    def keeps_other_questions(self, spec: ModelSpec, reads_their_rows: bool) -> bool:
        """Whether it leaves the logits of the parent's other questions exactly as they were.

        An exact fit of probes always does. An encoder's refits every question whose rows it reads.
        """
        return self.is_only_a_fit(spec) and (spec.probes is not None or not reads_their_rows)

    def find_blend_stage(self) -> int | None:
        """Returns the position of the last stage that learns the labels as they are, if there is one.

        An `apart` model's blend is fitted there. Any earlier, its words would leave later stages nothing to
        learn from the same rows, and any later it would undo what a reward taught.
        """
        stages = self.stages[: self.steps]
        positions = [n for n, stage in enumerate(stages) if stage.objective not in ("feedback", "reward")]
        return positions[-1] if positions and stages[positions[-1]].td_lambda == 1 else None

    def with_blend_stage(self, spec: ModelSpec) -> Self:
        """Returns it with an exact fit after that stage, unless it is one."""
        position, fit = self.find_blend_stage(), Stage(tune="head", shuffle_options=False)
        if position is None or not (spec.blend and fit.is_solved_exactly(spec)):
            return self
        if self.stages[position].is_solved_exactly(spec):
            return self
        stages = [*self.stages[: position + 1], fit, *self.stages[position + 1 :]]
        return self.model_copy(update={"stages": stages, "steps": self.steps and self.steps + 1})

    def idle_keys(self) -> dict[str, tuple[Objective, ...]]:
        """Returns the keys that are changed to no effect, each with the objectives that read it."""
        idle = {}
        for key, readers in _READ_ONLY_BY.items():
            default = Stage.model_fields[key].default
            objectives = {stage.objective for stage in self.stages if getattr(stage, key) != default}
            if objectives and objectives.isdisjoint(readers):
                idle[key] = readers
        return idle
