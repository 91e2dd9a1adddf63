"""The settings that, with the weights, fix a model's answers. Recipes import this, so it needs no torch."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

Readout = Literal["pointer", "leaf"]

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
    """A hub id, or an absolute folder."""
    revision: str | None = None


class Template(BaseModel):
    version: Literal[1] = 1
    start_token: int | None
    delimiter_token: int


class ModelSpec(BaseModel):
    backbone: Backbone
    template: Template
    schema_first_from: int | None = None
    readouts: Readouts = Readouts()
    limits: Limits = Limits()
