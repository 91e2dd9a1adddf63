"""An endpoint's settings. The command imports this, so it needs neither Ray nor torch."""

import ipaddress
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from branchwise.contract.schema import Name, Pattern
from branchwise.formats.takeover import DEFAULT_AGREEMENT
from branchwise.model.spec import DEFAULT_ENGINE, EngineSettings, Precision

APP_NAME = "branchwise"
LOOPBACK = "127.0.0.1"
MAX_EXPLORED = 0.2
BYTES_A_TOKEN = 4
# At Python's 700, the collector scans a queue's requests again and again, though they make almost no cycles.
GC_THRESHOLD = 50_000


class DecisionSettings(BaseModel):
    """Where the decision log is, what it keeps, and which questions it explores."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    location: str
    """Empty leaves the choice to `learn`."""
    share: float = Field(default=1.0, gt=0, le=1)
    days: int | None = Field(default=None, ge=1, le=36_500)
    redact: dict[Name, Pattern] = {}
    explore: dict[str, Annotated[float, Field(gt=0, le=MAX_EXPLORED)]] = {}
    """By question id, the share of logged decisions that take another action."""
    explore_seed: int | None = None
    """For replays: a state then always gets the same action. It is not part of the public surface."""
    flush_seconds: float = Field(default=10.0, gt=0)


class LearnSettings(BaseModel):
    """How a student takes over from the served model."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    agreement: float = Field(default=DEFAULT_AGREEMENT, ge=0.5, le=0.999)
    student: str | None = None
    """Its backbone. None is the usual encoder, or the multilingual one where the states call for that."""
    # The rest is found at the start.
    teacher: str = ""
    precision: Precision = "auto"
    takes_any_name: bool = False
    owns_log: bool = False


class ServeSettings(BaseModel):
    """All of an endpoint's settings but its models."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    host: str = LOOPBACK
    port: int | None = Field(default=None, ge=1, le=65_535)
    """The port that the ingresses open themselves. With None, requests come through Serve's proxy."""
    tls_cert: Path | None = None
    tls_key: Path | None = None
    """Each ingress reads the two files itself, so the key never reaches Ray."""
    keys_file: Path | None = None
    key_digests: dict[str, float | None] = Field(default={}, repr=False)
    """The digests of the environment's keys, with their rate limits. The keys never reach Ray."""
    allow_anonymous: bool = False
    aliases: dict[str, str] = {}
    """More names that `model` may take, each with the name that it stands for."""
    log: Path | None = None
    decisions: DecisionSettings | None = None
    learn: LearnSettings | None = None
    no_console: bool = False
    """Whether to leave out the console and the API's page."""

    engine: EngineSettings = DEFAULT_ENGINE
    queue_tokens: int | None = Field(default=None, ge=1)
    """None is what a replica measures that it can compute in half of `queue_seconds`."""
    queue_seconds: float = Field(default=8.0, gt=0)
    """The official SDK gives up after 10."""

    min_replicas: int = Field(default=1, ge=0)
    max_replicas: int | None = Field(default=None, ge=1)
    gpus: float | None = Field(default=None, gt=0, le=1)
    target_tokens: int | None = Field(default=None, ge=1)
    """The tokens to have queued on each replica. None is a quarter of the queue."""
    upscale_seconds: float = Field(default=5.0, ge=0)
    downscale_seconds: float = Field(default=120.0, ge=0)
    min_ingresses: int = Field(default=1, ge=1)
    max_ingresses: int | None = Field(default=None, ge=1)
    spread_ingresses: bool = False
    poll_seconds: float = Field(default=2.0, gt=0)

    @property
    def large_bytes(self) -> int:
        """A body of more bytes probably overflows a pack."""
        return BYTES_A_TOKEN * self.engine.pack_tokens

    @property
    def has_keys(self) -> bool:
        return bool(self.keys_file or self.key_digests)

    @property
    def is_open_to_anyone(self) -> bool:
        return not (self.host == "localhost" or ipaddress.ip_address(self.host).is_loopback or self.has_keys)

    @model_validator(mode="after")
    def _is_safe_and_whole(self) -> Self:
        try:
            is_open = self.is_open_to_anyone
        except ValueError:
            raise ValueError(
                f"--host {self.host!r} is not an IP address. Give one, such as 0.0.0.0"
            ) from None
        if is_open and not self.allow_anonymous:
            raise ValueError(
                f"anyone who can reach {self.host} could use the endpoint. Give --keys FILE, or add "
                "--allow-anonymous"
            )
        if bool(self.tls_cert) != bool(self.tls_key):
            raise ValueError("TLS needs both --tls-cert and --tls-key")
        if self.decisions and not (self.decisions.location or self.learn):
            raise ValueError("the decision log needs a location")
        if self.learn and self.decisions and self.decisions.explore:
            raise ValueError("--explore gives answers an action, so no student would take them. Leave it out")
        if self.max_replicas and self.min_replicas > self.max_replicas:
            raise ValueError("--min-replicas is more than --max-replicas")
        if self.max_ingresses and self.min_ingresses > self.max_ingresses:
            raise ValueError("--min-ingresses is more than --max-ingresses")
        return self


def serve_config(
    models: Sequence[str], port: int, settings: ServeSettings, variables: Mapping[str, str] = {}
) -> dict[str, Any]:
    """Returns the configuration, as `serve deploy` and a RayService take it."""
    settings = settings.model_copy(update={"port": port})
    arguments = {"models": list(models)} | settings.model_dump(mode="json", exclude_defaults=True)
    return {
        "proxy_location": "Disabled",
        "logging_config": {"enable_access_log": False},
        "applications": [
            {
                "name": APP_NAME,
                "route_prefix": "/",
                "import_path": "branchwise_serve.app:application",
                "args": arguments,
                **({"runtime_env": {"env_vars": dict(variables)}} if variables else {}),
            }
        ],
    }
