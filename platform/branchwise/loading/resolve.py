"""From a model's name to its files on this machine, and from those to a network or an engine."""

import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from branchwise.artifacts.checkpoint import Checkpoint, recover_questions
from branchwise.artifacts.ref import BaseRef, ChatRef, FolderRef, HubRef, ModelRef, VersionRef, parse_ref
from branchwise.contract.redaction import Redactor
from branchwise.errors import ChangedFolderError, InputError, error_prefix
from branchwise.formats.manifest import MANIFEST, Manifest
from branchwise.loading.endpoints import require_allowed
from branchwise.model.family import get_family
from branchwise.model.spec import DEFAULT_ENGINE, Backbone, EngineSettings, ModelSpec, NumberFormat, Precision
from branchwise.storage import checksums
from branchwise.storage.home import home
from branchwise.storage.location import Location

if TYPE_CHECKING:
    from branchwise.decision.decide import Tier
    from branchwise.decision.guard import Guard
    from branchwise.decision.questions import KnownQuestions
    from branchwise.decision.words import Words
    from branchwise.model.compute import Compute
    from branchwise.model.engine import Engine
    from branchwise.model.network import Network
    from branchwise.remote.address import Endpoint

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ResolvedModel:
    """One model's manifest and files. After it is sent to another node, call `fetched_here`."""

    ref: ModelRef
    """Names these very weights from any directory: an alias is resolved to its number."""
    name: str
    """What responses call the model."""
    manifest: Manifest
    checkpoint: Checkpoint | None
    """The checkpoint's files, or None for an untrained backbone."""
    unsaved_guard: "Guard | None" = field(default=None, compare=False)
    """A guard that has just been fitted, in place of the checkpoint's."""
    redaction: Mapping[str, str] = field(default_factory=dict, compare=False)
    """The patterns, by name, that were redacted from what it trained on."""
    keeps_precision: bool = field(default=False, compare=False)
    """Whether it runs in its own precision whatever is asked for, as a larger model does."""
    is_later_tier: bool = field(default=False, compare=False)
    given_precision: NumberFormat | None = None
    """The precision that an escalation gave it, in place of its own."""

    @classmethod
    def untrained(cls, spec: ModelSpec) -> Self:
        name = Location(spec.backbone.name).name
        return cls(BaseRef(spec.backbone.name), name, Manifest(name=name, spec=spec, weights="none"), None)

    @property
    def uri(self) -> str:
        return str(self.ref)

    @property
    def serving_key(self) -> str:
        """What a replica holds it under. Two versions may escalate to one model in different ways."""
        template = self.manifest.spec.template
        reads_letters = isinstance(self.ref, ChatRef) and not getattr(template, "words", None)
        key = self.uri + " by letters" * reads_letters
        return f"{key} in {self.given_precision}" if self.given_precision else key

    @property
    def weights_key(self) -> str:
        """A key that is equal for models that can share one loaded backbone."""
        if self.manifest.has_full_weights:
            return self.uri
        return f"{self.manifest.spec.weights_key()} {self.manifest.precision}"

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the content of the folders that it names. It is empty if it names none."""
        from branchwise.artifacts import backbones, pins

        files = {}
        if not self.manifest.has_full_weights:
            files = {
                f"backbone:{name}": sha for name, sha in (self.manifest.spec.backbone.files or {}).items()
            }
        if isinstance(self.ref, FolderRef) and self.checkpoint:
            files |= pins.hash_model(self.checkpoint.folder)
        elif isinstance(self.ref, HubRef) and backbones.is_folder(self.ref.source):
            files |= pins.hash_model(Location.at(self.ref.source).download())
        return checksums.digest(files) if files else ""

    @cached_property
    def guard(self) -> "Guard | None":
        from branchwise.loading.guard import load_guard

        if not (self.manifest.profile and self.checkpoint):
            return None
        return self.unsaved_guard or load_guard(self.manifest.profile, self.checkpoint)

    @cached_property
    def words(self) -> "Words | None":
        from branchwise.loading.words import load_words

        return load_words(self.manifest, self.checkpoint) if self.manifest.words and self.checkpoint else None

    @cached_property
    def questions(self) -> "KnownQuestions":
        from branchwise.decision.questions import KnownQuestions

        # A later tier answers the menu that the first one hands it.
        return KnownQuestions(self.manifest, translates=not self.is_later_tier)

    @cached_property
    def tier(self) -> "Tier":
        from branchwise.decision.decide import Tier

        escalation = self.manifest.escalation
        threshold = escalation.below if escalation else None
        return Tier(
            self.name,
            self.manifest.temperatures,
            self.guard,
            threshold,
            self.words,
            bool(self.manifest.takeover),
        )

    @property
    def endpoint(self) -> "Endpoint | None":
        """The endpoint that answers what it leaves, if that is no model of ours."""
        return self.manifest.escalation.endpoint if self.manifest.escalation else None

    def as_judged(self) -> Self:
        """Returns a student without its teacher, to which its promise ties it, and any other as it is."""
        return self.with_manifest(escalation=None) if self.manifest.takeover else self

    def read_state(self, state: Any) -> Any:
        return read_state(self.manifest.spec, state)

    def fetched_here(self) -> Self:
        """Downloads its checkpoint, unless this machine has the folder."""
        if self.checkpoint is None or self.checkpoint.folder.is_dir():
            return self
        return replace(self, checkpoint=fetch_model(self.ref).checkpoint)

    def with_manifest(self, **changes: Any) -> Self:
        return replace(self, manifest=self.manifest.model_copy(update=changes))

    def in_callers_order(self) -> Self:
        """Returns it reading a JSON state's keys in the order in which they come."""
        return self.with_manifest(spec=self.manifest.spec.model_copy(update={"key_order": None}))

    def with_guard(self, guard: "Guard") -> Self:
        return replace(self.with_manifest(profile=guard.profile), unsaved_guard=guard)

    def trained_states(self) -> set[int]:
        return self.checkpoint.trained_states() if self.checkpoint else set()

    def states_known_to_either(self) -> set[int]:
        """Returns the states that it, or the larger model that it escalates to, trained on."""
        larger = self.larger()
        return self.trained_states() | (larger.trained_states() if larger else set())

    def larger(self) -> "ResolvedModel | None":
        """Fetches the model that it escalates to, if there is one."""
        escalation = self.manifest.escalation
        if not escalation or escalation.endpoint:
            return None
        mend = f"Name another with `branchwise models escalate {self.uri} --to MODEL`."
        try:
            larger = fetch_model(escalation.to)
        except InputError as error:
            raise InputError(f"{self.uri} escalates to {escalation.to}. {error} {mend}") from None
        if escalation.created not in (None, larger.manifest.created):
            raise InputError(f"{escalation.to} is not the model with which {self.uri} was judged. {mend}")
        if escalation.fingerprint not in (None, larger.fingerprint):
            raise ChangedFolderError(
                f"{escalation.to} has changed since {self.uri} was judged with it. {mend}"
            )
        if escalation.fingerprint is None and isinstance(larger.ref, ChatRef):
            larger = larger.in_callers_order()  # as it read them when the pair was judged
        if not escalation.reads_words and isinstance(larger.ref, ChatRef):
            spec = larger.manifest.spec
            letters = spec.template.model_copy(update={"words": None})
            larger = larger.with_manifest(spec=spec.model_copy(update={"template": letters}))
        larger = larger.with_manifest(
            escalation=None, precision=escalation.precision or larger.manifest.precision
        )
        return replace(larger, keeps_precision=True, is_later_tier=True, given_precision=escalation.precision)

    def tuned_backbone(self) -> Backbone | None:
        return self.checkpoint.tuned_backbone() if self.checkpoint else None

    def compute(self, precision: Precision) -> "Compute":
        """Returns how it runs here. `auto` is its own precision, if it has one."""
        from branchwise.model.compute import Compute

        stored = self.manifest.precision
        precision = "auto" if self.keeps_precision else precision
        if not stored or precision != "auto":
            return Compute.for_inference(precision)
        try:
            return Compute.for_inference(stored)
        except InputError as error:
            if self.given_precision:
                raise InputError(
                    f"{self.uri} is to run in {stored}, which this machine cannot. {error} Give that to "
                    "`branchwise models escalate` as --precision."
                ) from None
            raise InputError(
                f"{self.uri} was optimised for {stored}, which this machine cannot run. {error} `serve` and "
                "`score` take that as --precision. For other commands, run `branchwise models optimize` here."
            ) from None

    def warn_if_overridden(self, precision: Precision) -> None:
        own = self.manifest.precision
        if own and precision not in ("auto", own):
            logger.warning("Warning: %s was calibrated and judged in %s, not %s.", self.uri, own, precision)

    def load_to_answer(self, precision: Precision) -> "Network":
        """Loads it for callers, who are warned if that is not the precision at which it was judged."""
        from branchwise.model.compute import Compute

        if not self.keeps_precision:
            self.warn_if_overridden(precision)
        compute = self.compute(precision)
        if compute.is_int8 and Compute.for_inference().is_gpu:
            logger.warning("Warning: %s runs in int8, which uses the CPU and not the GPU.", self.uri)
        return self.load_network(compute)

    def load(self, precision: Precision = "fp32") -> "Network":
        return self.load_network(self.compute(precision))

    def load_network(self, compute: "Compute") -> "Network":
        from branchwise.artifacts import backbones, weights

        spec = self.manifest.spec
        if compute.is_int8:
            os.environ.setdefault("NUMBA_CACHE_DIR", str(home() / "compiled"))
        if self.checkpoint is None:
            _, tokenizer = backbones.load_tokenizer(spec.backbone)
            network = backbones.load_network(spec, tokenizer, compute)
        else:
            _ = self.guard, self.words  # a damaged one is refused now, and not at the first request
            if not self.manifest.has_full_weights:
                with error_prefix(self.uri):
                    backbones.whole_folder(spec.backbone)  # refuses one that has changed
            network = weights.load(self.checkpoint, compute)
            network.use_spec(spec)
        is_in_the_hubs_cache = spec.backbone.revision and not self.manifest.has_full_weights
        if not (compute.is_gpu or is_in_the_hubs_cache):
            network.detach_from_files()
        return network

    def engine(self, settings: EngineSettings = DEFAULT_ENGINE) -> "Engine":
        return self.build_engine(self.load_to_answer(settings.precision), settings)

    def build_engine(
        self, network: "Network", settings: EngineSettings, sibling: "Engine | None" = None
    ) -> "Engine":
        """Consumes `network`. It may share the weights of `sibling`, which has the same `weights_key`."""
        engine = get_family(self.manifest.spec).engine(network, settings, sibling)
        topics = self.manifest.topics
        if topics and topics.has_encoder and self.checkpoint:
            from branchwise.loading.topics import bundled_encoder

            engine.encode_states = bundled_encoder(self.checkpoint)
        return engine


def read_state(spec: ModelSpec, state: Any) -> Any:
    """Returns a state as the model reads it: unwrapped, redacted, and with its keys in order."""
    state = spec.order_keys(spec.unwrap(state))
    return Redactor(spec.redact).content(state) if spec.redact else state


def fetch_model(model: ModelRef | str | Path | Location) -> ResolvedModel:
    """Finds a model that is to be run. A backbone's folder that it never pinned is pinned from now on."""
    found = find_model(model)
    if not isinstance(found.ref, VersionRef):
        require_allowed(found.manifest, found.uri)
    backbone = found.manifest.spec.backbone
    is_unpinned = backbone.files is None and not (backbone.revision or found.manifest.has_full_weights)
    if is_unpinned and not isinstance(found.ref, BaseRef | ChatRef | HubRef) and Path(backbone.name).is_dir():
        from branchwise.artifacts.pins import hash_backbone

        # It then holds for as long as this one serves, and for its successors.
        backbone.files = hash_backbone(Path(backbone.name))
    return found


def find_model(model: ModelRef | str | Path | Location) -> ResolvedModel:
    """Resolves a MODEL argument, and downloads its checkpoint once if that is in a registry or a store."""
    ref = parse_ref(model)
    if isinstance(ref, BaseRef):
        from branchwise.artifacts.backbones import describe_backbone

        spec, _ = describe_backbone(ref.backbone)
        spec.questions = []
        return ResolvedModel.untrained(spec)
    if isinstance(ref, FolderRef) and is_published_folder(ref.folder):
        ref = HubRef(ref.folder)
    if isinstance(ref, ChatRef | HubRef):
        from branchwise.artifacts.published import fetch_chat, fetch_published

        pinned, checkpoint = fetch_chat(ref) if isinstance(ref, ChatRef) else fetch_published(ref)
        manifest = checkpoint.manifest()
        converted = ResolvedModel(pinned, manifest.name, manifest, checkpoint)
        # A published model answers as its publisher's code does.
        return converted.in_callers_order() if isinstance(ref, HubRef) else converted
    if isinstance(ref, FolderRef):
        location = Location.at(ref.folder)
        checkpoint = Checkpoint(location.download())
        manifest = _with_its_questions(checkpoint, lambda: "")
        return _stored(FolderRef(str(location)), manifest.name, manifest, checkpoint)

    from branchwise.registry.versions import Registry

    registry = Registry()
    version = registry.resolve(ref)
    checkpoint = Checkpoint(registry.fetch(version))
    manifest = _with_its_questions(checkpoint, lambda: registry.validation_lines(version))
    return _stored(version.ref, version.label, manifest, checkpoint)


def _stored(ref: ModelRef, name: str, manifest: Manifest, checkpoint: Checkpoint) -> ResolvedModel:
    redaction = manifest.spec.redact or checkpoint.recipe_redaction()
    return ResolvedModel(ref, name, manifest, checkpoint, redaction=redaction)


def is_published_folder(folder: str) -> bool:
    location = Location.at(folder)
    if (location / MANIFEST).is_file():
        return False
    from branchwise.artifacts.published import is_published

    return is_published(location)


def _with_its_questions(checkpoint: Checkpoint, validation_lines: Callable[[], str]) -> Manifest:
    manifest = checkpoint.manifest()
    if manifest.spec.questions is None:
        manifest.spec.questions = recover_questions(checkpoint.folder, manifest, validation_lines)
    return manifest
