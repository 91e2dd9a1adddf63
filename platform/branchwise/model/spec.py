"""The settings of a model and of the engine that runs it. Recipes import this, so it needs no torch."""

from dataclasses import dataclass
from math import prod
from typing import Any, ClassVar, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from branchwise.contract.json import sort_keys
from branchwise.contract.requests import Question, QuestionType
from branchwise.contract.trained import Match, TrainedQuestion, get_menu, nearest, pair_options
from branchwise.contract.wrappers import unwrap_state
from branchwise.model.columns import StateColumn

Readout = Literal["pointer", "leaf"]
EncoderLayout = Literal["apart", "joint", "pair"]
TemplateKind = Literal["tree", "chat", "brackets", "jinja", "apart", "joint", "laya", "pair"]
NumberFormat = Literal["fp32", "bf16", "int8"]
Precision = Literal["auto", "fp32", "bf16", "int8"]
TrainingPrecision = Literal["auto", "fp32", "bf16"]

DEFAULT_PACK_TOKENS = 2048
ENCODER_CACHE_MB = 256


class Readouts(BaseModel):
    """The readout that each type of question uses."""

    model_config = ConfigDict(extra="forbid")

    choice: Readout = "pointer"
    score: Readout = "leaf"
    noul: Readout = "leaf"


class Limits(BaseModel):
    """A model's token limits. A request past any of them is refused."""

    path_tokens: int = 32_768
    """The most for the state and its longest question. It is lowered to the backbone's context."""
    request_tokens: int = 65_536
    """The most for the state, counted once, and every question."""
    forest_tokens: int = 262_144
    """The most that a request may compute. Schema first repeats the state under each menu."""


class Backbone(BaseModel):
    """The pretrained language model that a decision model is built on."""

    name: str
    """A hub id, an absolute folder or a URI."""
    revision: str | None = None
    files: dict[str, str] | None = Field(default=None, exclude_if=lambda files: files is None)
    """For a folder, the SHA-256 of each file that is read. A folder that differs is refused."""

    @property
    def pinned_name(self) -> str:
        """Its name as a recipe gives it, with `@REVISION` if it has one."""
        return f"{self.name}@{self.revision}" if self.revision else self.name


class Template(BaseModel):
    """The special tokens of a causal model's token tree."""

    kind: ClassVar[TemplateKind] = "tree"
    version: Literal[1] = 1
    start_token: int | None
    delimiter_token: int


class PairSettings(BaseModel):
    """How a reranker or an entailment model reads two texts, and which of its labels score them."""

    between: list[int]
    """The tokens between the two."""
    has_second_type: bool
    """Whether the second text has a token type of its own."""
    yes_label: int
    no_label: int | None
    """None for a reranker, whose one score is the logit of yes."""
    reads_instructions: bool = False
    """Whether a Choice's instructions go before each option. Only a model that trains so can use them."""

    @property
    def is_entailment(self) -> bool:
        return self.no_label is not None


class EncoderTemplate(BaseModel):
    """An encoder's token layout, its special tokens, and how it makes one vector of a text."""

    version: Literal[2] = 2
    layout: EncoderLayout
    start_token: int
    delimiter_token: int
    marker_token: int | None
    reserved_tokens: list[int]
    """The special tokens, which no text may become."""
    window: int = Field(gt=2)
    """The most tokens in one sequence."""
    pooling: Literal["mean", "cls"] = "mean"
    lower_case: bool = False
    state_prefix: str = ""
    option_prefix: str = ""
    laya_head_layers: int | None = Field(default=None, ge=0, exclude_if=lambda layers: layers is None)
    """Set for a laya checkpoint, which also words its options and states in its own way."""
    pair: PairSettings | None = Field(default=None, exclude_if=lambda pair: pair is None)

    @property
    def kind(self) -> TemplateKind:
        return self.layout if self.laya_head_layers is None else "laya"


class WordReplies(BaseModel):
    """Where a chat model replies with an option's own words, and not with its letter."""

    from_options: dict[QuestionType, int]
    """By type, the number of options from which it does."""
    prior_weight: float
    """How much of such replies' logits for an empty state is taken off."""


class ChatTemplate(BaseModel):
    """A chat model's one user turn, and the labels at whose logits its reply is read."""

    kind: ClassVar[TemplateKind] = "chat"
    version: Literal[3] = 3
    opening: list[int]
    """The tokens before the user's text."""
    closing: list[int]
    """The tokens after it, up to where the reply gives a label."""
    delimiter_token: int
    """The token that ends the turn."""
    reserved_tokens: list[int]
    labels: dict[str, int]
    """The options' labels in order, with their tokens."""
    no_and_yes: tuple[int, int]
    orders: int = Field(ge=1)
    """In how many orders the options are listed. Their logits are averaged."""
    prior_weight: float
    """How much of the logits for an empty state is taken off."""
    words: WordReplies | None = Field(default=None, exclude_if=lambda words: words is None)

    @property
    def num_rows(self) -> int:
        return len(self.labels) + 2


class BracketTemplate(BaseModel):
    """kev's layout, which any2jev follows: five delimiters, and a pointer from the last to each option."""

    kind: ClassVar[TemplateKind] = "brackets"
    version: Literal[4] = 4
    dialect: Literal["kev", "any2jev"]
    delimiters: tuple[int, int, int, int, int]
    """They open the state, a question and an option, close an option, and ask for the decision."""
    reserved_tokens: list[int]
    pointer_width: int = Field(gt=0)
    has_own_embeddings: bool
    """Whether the head holds the delimiters' embeddings, in place of the backbone's."""

    @property
    def delimiter_token(self) -> int:
        return self.delimiters[3]


class JinjaTemplate(BaseModel):
    """transformers' decision format: a Jinja prompt for each question, which is read at one place."""

    kind: ClassVar[TemplateKind] = "jinja"
    version: Literal[5] = 5
    settings: dict[str, Any]
    """The arguments of transformers' DecisionConfig."""
    tokenizer_settings: dict[str, Any]
    """The chat template, and the special tokens that templates name."""
    delimiter_token: int
    reserved_tokens: list[int]
    label_tokens: dict[QuestionType, list[int]] | None
    """The tokens whose logits are read, or None if the model has a head of its own."""
    first_rows: dict[QuestionType, int]
    """Where each type's labels start among the head's rows."""
    num_rows: int = Field(gt=0)
    softcap: float | None = Field(default=None, gt=0)


class BlendSpec(BaseModel):
    """What an `apart` model's trained questions read beside the last layer and the state's words."""

    layers: list[int]
    """The earlier layers, in rising order. 0 is the embeddings. Any that the model lacks are left out."""
    columns: dict[str, StateColumn] = {}
    """The keys of a JSON state that are read as features, and not as prose."""


class Probe(BaseModel):
    """A linear head for one question of a chat model or a published one, on one layer's frozen state."""

    asked: TrainedQuestion
    layer: int = Field(ge=1)
    """It reads the state after so many layers, or after the last if the model has fewer."""
    own_weight: float = Field(allow_inf_nan=False)
    """How much of the model's own logits it adds. With none, no later layer need be computed."""


class ProbeUse(NamedTuple):
    """The probe that answers a caller's question."""

    number: int
    question: Question
    """What the model reads, which has the whole menu that the probe was fitted on."""
    columns: list[int]
    """The place on that menu of each outcome that the caller offers."""


@dataclass(frozen=True)
class Traits:
    """What code outside a family may know of one kind of model."""

    is_encoder: bool = False
    embeds_states: bool = False
    """Whether it makes one vector of a state, apart from the options, and has a linear head on that."""
    has_deep_head: bool = False
    """Whether its head has layers of its own, and so no opinion until it is trained."""
    has_pretrained_head: bool = False
    """Whether its head is a part of the pretrained model, and is loaded with it."""
    has_readouts: bool = False
    """Whether `readouts` and `schema_first_from` apply to it."""
    takes_probes: bool = False
    """Whether a `head` stage gives each question a `Probe`."""
    is_imported: bool = False
    """Whether it is a chat model or a published one, or was tuned from either."""


class ModelSpec(BaseModel):
    """The settings that, together with the weights, fix a model's answers."""

    backbone: Backbone
    template: Template | EncoderTemplate | ChatTemplate | BracketTemplate | JinjaTemplate = Field(
        discriminator="version"
    )
    layers: int | None = Field(default=None, ge=1, exclude_if=lambda layers: layers is None)
    """How many of the backbone's layers it runs, counted from the first. None means all."""
    schema_first_from: int | None = None
    readouts: Readouts = Readouts()
    set_attention: bool = False
    """Whether the leaves of a Choice attend to each other in the head."""
    canonical_order: bool = False
    """Whether a Choice's options are sorted before the model reads them. New models have it on."""
    limits: Limits = Limits()
    questions: list[TrainedQuestion] | None = Field(default=None, exclude_if=lambda known: known is None)
    """The questions that it and its ancestors trained on, the latest first. None if they are not known."""
    key_order: list[str] | None = Field(default=None, exclude_if=lambda keys: keys is None)
    """The order in which a JSON state's keys are read, with any others sorted after them. None leaves them
    in the caller's order."""
    redact: dict[str, str] = Field(default={}, exclude_if=lambda patterns: not patterns)
    """The patterns, by name, that are redacted from a request before it is read, as they were in training."""
    blend: BlendSpec | None = Field(default=None, exclude_if=lambda blend: blend is None)
    probes: list[Probe] | None = Field(default=None, exclude_if=lambda probes: probes is None)
    """None where a `head` stage fits none, as in a run that a release without them began."""

    @property
    def unwraps(self) -> bool:
        """Whether it looks inside clients' wrappers. A version with no `key_order` answers without that."""
        return self.key_order is not None

    @property
    def columns(self) -> dict[str, StateColumn]:
        """The keys of a JSON state that are read as features, and not as prose."""
        return self.blend.columns if self.blend else {}

    def match(self, question: Question) -> Match | None:
        """Returns the trained question that is most like this one, if any is close."""
        return nearest(self.questions or (), question, self.unwraps)

    def as_trained(self, question: Question) -> Question:
        """Respells a question as in training: a model knows it by its tokens, which letter case changes."""
        match = self.match(question)
        return match.respelled(question, self.unwraps) if match else question

    def find_probe(self, question: Question) -> ProbeUse | None:
        """Returns the probe of that question, unless the caller offers an option that it has never seen."""
        match = self.match(question) if self.probes else None
        if not (match and match.is_same_question) or match.new_options(question):
            return None
        for number, probe in enumerate(self.probes or ()):
            if probe.asked.is_same_as(match.trained):
                read = probe.asked.question
                if probe.asked.varies:
                    read = read.model_copy(update={"instructions": question.instructions})
                pairs = pair_options(get_menu(read), get_menu(question))
                return ProbeUse(number, read, [pairs[place] for place in range(len(question.outcomes))])
        return None

    def unwrap(self, state: Any) -> Any:
        """Returns the state without a client's wrapper, which only a model for any question has a use for."""
        if not (isinstance(state, dict) and self.unwraps and self.questions):
            return state
        inputs = unwrap_state(state, self.key_order or ())
        if inputs is state or any("instructions" in known.varies for known in self.questions):
            return state
        return inputs

    def order_keys(self, state: Any) -> Any:
        """Returns the state with the keys of each of its objects in the model's order."""
        if isinstance(state, str) or self.key_order is None:
            return state
        return sort_keys(state, self.key_order)

    def weights_key(self) -> str:
        """Returns a key that is equal for models whose adapters can share one loaded backbone."""
        return self.model_dump_json(include={"backbone", "layers", "limits"})

    def has_large_menu(self, question: Question, added_options: int = 0) -> bool:
        """Whether its number of options alone would put the question before the state."""
        if self.schema_first_from is None or getattr(self.readouts, question.type) != "pointer":
            return False
        return len(question.outcomes) + added_options >= self.schema_first_from

    def is_schema_first(self, question: Question) -> bool:
        """Whether the question goes before the state.

        A variant of a trained question goes by that one's number of options. Any other question takes the
        layout that all the trained ones have, or else goes by its own number.
        """
        threshold = self.schema_first_from
        if threshold is None or getattr(self.readouts, question.type) != "pointer":
            return False
        known = self.questions or []
        if match := self.match(question):
            precedents = [match.trained]
        else:
            precedents = [
                trained for trained in known if getattr(self.readouts, trained.question.type) == "pointer"
            ]
        layouts = {trained.is_schema_first(threshold) for trained in precedents}
        if layouts == {True}:
            return True
        if layouts == {False}:
            return False
        return self.has_large_menu(question)


def shorten(config: Any, layers: int | None) -> Any:
    """Changes transformers' config, in place, to that of the backbone's first layers. Returns it."""
    text = config.get_text_config()
    if layers and layers < text.num_hidden_layers:
        text.num_hidden_layers = layers
        if getattr(text, "layer_types", None):
            text.layer_types = text.layer_types[:layers]
    return config


class EngineSettings(BaseModel, frozen=True):
    """How a loaded model runs: its precision, its cache and the size of its passes."""

    precision: Precision = "auto"
    """The number format to compute in. `auto` is the model's own, if `models optimize` gave it one. Otherwise
    it is bf16 on a GPU that has it, and fp32 on CPU."""
    cache_mb: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    """The memory, in MiB, for the prefix cache, which saves computing a repeated state or menu again. 0 turns
    it off, and the default is 1,024 on CPU and 4,096 on a GPU, or 256 for an encoder."""
    pack_tokens: int = Field(default=DEFAULT_PACK_TOKENS, ge=1)
    """The most tokens to compute in one forward pass. A larger request is split over several passes."""


DEFAULT_ENGINE = EngineSettings()


@dataclass(frozen=True)
class SnapshotShape:
    """The sizes of all that a hybrid's linear layers remember of one path, in fp32."""

    layers: list[int]
    """The linear layers' numbers among all the layers."""
    state: tuple[int, int, int]
    """Its heads, key width and value width."""
    tail: tuple[int, int]
    """The convolution's last inputs, the oldest first, and their channels."""

    @property
    def num_bytes(self) -> int:
        return 4 * len(self.layers) * (prod(self.state) + prod(self.tail))


@dataclass(frozen=True)
class Shape:
    """A backbone's sizes, counted in elements and not in bytes."""

    layers: int
    width: int
    head_width: int
    keys: int
    """The size of one token's keys in one layer."""
    layer: int
    embeddings: int
    weights: int
    lora_weights_per_rank: int
    activations: int
    """What autograd keeps of one layer for one token."""
    linear_layers: int = 0
    """How many of the layers keep no keys."""
    snapshot: SnapshotShape | None = None
