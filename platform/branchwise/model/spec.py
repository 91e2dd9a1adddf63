"""The settings of a model and of the engine that runs it. Recipes import this, so it needs no torch."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

Readout = Literal["pointer", "leaf"]
Precision = Literal["auto", "fp32", "bf16"]

DEFAULT_PACK_TOKENS = 2048


class Readouts(BaseModel):
    model_config = ConfigDict(extra="forbid")

    choice: Readout = "pointer"
    score: Readout = "leaf"
    noul: Readout = "leaf"


class Limits(BaseModel):
    path_tokens: int = 32_768
    """The state and its longest question. Lowered to the backbone's context."""
    request_tokens: int = 65_536
    """The state once and every question."""
    forest_tokens: int = 262_144
    """What a request computes. Schema first repeats the state under each menu."""


class Backbone(BaseModel):
    name: str
    """A hub id, an absolute folder or a URI."""
    revision: str | None = None


class Template(BaseModel):
    version: Literal[1] = 1
    start_token: int | None
    delimiter_token: int


class ModelSpec(BaseModel):
    """With the weights, this fixes a model's answers."""

    backbone: Backbone
    template: Template
    schema_first_from: int | None = None
    readouts: Readouts = Readouts()
    set_attention: bool = False
    """Whether the leaves of a Choice attend to each other in the head."""
    canonical_order: bool = False
    """Whether a Choice's options are sorted before the model reads them. New models have it on."""
    limits: Limits = Limits()


class EngineSettings(BaseModel, frozen=True):
    precision: Precision = "auto"
    """Auto is bf16 on a GPU that has it, and otherwise fp32."""
    cache_mb: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    """The prefix cache's budget in MiB. 0 turns it off; None is 1,024 on CPU and 4,096 on a GPU."""
    pack_tokens: int = Field(default=DEFAULT_PACK_TOKENS, ge=1)


DEFAULT_ENGINE = EngineSettings()
