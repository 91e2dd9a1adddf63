"""What a MODEL argument means: a checkpoint folder, a registered version or an untrained backbone."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from branchwise.known_questions import KnownQuestions
from branchwise.model.manifest import Manifest
from branchwise.model.older_questions import recovered_questions
from branchwise.model.spec import DEFAULT_ENGINE, EngineSettings, Precision
from branchwise.storage import Place

if TYPE_CHECKING:
    from branchwise.guard import Guard
    from branchwise.model.engine import Engine
    from branchwise.model.network import DecisionModel


@dataclass(frozen=True)
class Located:
    uri: str
    """Names these very weights from any directory: an alias is resolved to its number."""
    name: str
    """What responses call the model."""
    manifest: Manifest
    found_at: Path | None
    """On the machine that located it."""

    @property
    def folder(self) -> Path | None:
        return self.found_at and folder_of(self.uri, self.found_at)

    @property
    def is_registered(self) -> bool:
        return self.uri.startswith("models:")

    @cached_property
    def guard(self) -> "Guard | None":
        from branchwise.guard import Guard

        return (
            Guard.load(self.manifest.profile, self.folder) if self.manifest.profile and self.folder else None
        )

    @cached_property
    def questions(self) -> KnownQuestions:
        return KnownQuestions(self.manifest)

    def trained_states(self) -> set[int]:
        from branchwise.model import checkpoint

        return checkpoint.trained_states(self.folder) if self.folder else set()

    def load(self, precision: Precision = "fp32") -> "DecisionModel":
        from branchwise.model import backbone, checkpoint, device, network

        dtype = device.dtype_for(precision)
        if self.folder:
            _ = self.guard  # a damaged one is refused now, and not at the first request
            model = checkpoint.load(self.folder, dtype)
            model.use_spec(self.manifest.spec)
            return model
        return network.DecisionModel(
            self.manifest.spec, backbone.load_tokenizer(self.manifest.spec.backbone)[1], dtype
        )

    def engine(self, settings: EngineSettings = DEFAULT_ENGINE) -> "Engine":
        from branchwise.model.engine import Engine

        return Engine(self.load(settings.precision), settings)


def folder_of(uri: str, found_at: Path) -> Path:
    """Another node downloads a copy of its own."""
    return found_at if found_at.is_dir() else locate(uri).found_at or found_at


def locate(model: str | Path | Place) -> Located:
    model = str(model)
    if model.startswith("base:"):
        from branchwise.model.backbone import describe_backbone

        spec, _ = describe_backbone(model.removeprefix("base:"))
        spec.questions = []
        name = Place(spec.backbone.name).name
        return Located(
            f"base:{spec.backbone.name}", name, Manifest(name=name, spec=spec, weights="none"), None
        )
    if model.startswith("models:"):
        from branchwise.registry.versions import Registry

        registry = Registry()
        version = registry.resolve(model)
        folder = registry.fetch(version)
        manifest = _with_its_questions(folder, lambda: registry.validation_lines(version))
        return Located(version.uri, f"{version.name}/{version.version}", manifest, folder)
    folder = (place := Place.at(model)).local()
    manifest = _with_its_questions(folder, lambda: "")
    return Located(str(place), manifest.name, manifest, folder)


def _with_its_questions(folder: Path, validation_records: Callable[[], str]) -> Manifest:
    manifest = Manifest.read(folder)
    if manifest.spec.questions is None:
        manifest.spec.questions = recovered_questions(folder, manifest, validation_records)
    return manifest
