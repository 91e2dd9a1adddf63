"""A checkpoint's files, whether they are whole, and the questions that they name. It loads no model."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open
from tokenizers import Tokenizer

from branchwise.contract.hashing import content_hash
from branchwise.contract.json import load_json
from branchwise.contract.requests import TYPES
from branchwise.contract.trained import QuestionPart, TrainedQuestion, collect_questions
from branchwise.errors import InputError, error_prefix
from branchwise.formats.dataset import load_record_fields
from branchwise.formats.manifest import Manifest
from branchwise.model.spec import Backbone
from branchwise.model.tokenizer import SafeTokenizer

ADAPTER = "adapter"
BACKBONE = "backbone"
HEAD = "head.safetensors"
INDEX = "model.safetensors.index.json"
NGRAMS = "ngrams.safetensors"
RECIPE = "recipe.json"
REVIEWED = "reviewed_states.safetensors"
TOKENIZER = "tokenizer.json"
TOPICS = "topics.safetensors"
TOPIC_ENCODER = "topic_encoder"
TRAINED_STATES = "trained_states.safetensors"
WORDS = "words.safetensors"

_PARTS: tuple[QuestionPart, ...] = ("instructions", "criteria")


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint folder on this machine."""

    folder: Path
    converted_from: str | None = None
    """The chat model or the published one whose conversion this is."""

    def manifest(self) -> Manifest:
        return Manifest.read(self.folder)

    def tokenizer(self) -> SafeTokenizer:
        try:
            return SafeTokenizer(Tokenizer.from_file(str(self.folder / TOKENIZER)))
        except Exception as error:  # tokenizers raises nothing narrower
            raise self.damaged(f"{TOKENIZER}: {error}") from None

    def tuned_backbone(self) -> Backbone | None:
        """Returns the backbone inside it, if a stage tuned all the weights."""
        return Backbone(name=str(self.folder / BACKBONE)) if self.manifest().has_full_weights else None

    def recipe_redaction(self) -> dict[str, str]:
        """Returns the patterns that its recipe redacted."""
        if not (self.folder / RECIPE).is_file():
            return {}
        try:
            return dict(json.loads((self.folder / RECIPE).read_bytes()).get("redact", {}))
        except (AttributeError, TypeError, ValueError) as error:
            raise self.damaged(f"{RECIPE}: {error}") from None

    def trained_states(self) -> set[int]:
        """Returns the hashes of every state that it or an ancestor trained on."""
        return self._hashes(TRAINED_STATES)

    def reviewed_states(self) -> set[int]:
        """Returns the hashes of the states that the review sheets of its recipe answered."""
        return self._hashes(REVIEWED) if (self.folder / REVIEWED).is_file() else set()

    def _hashes(self, name: str) -> set[int]:
        try:
            with safe_open(self.folder / name, "numpy") as file:
                return set(file.get_tensor("hashes").tolist())
        except (SafetensorError, OSError) as error:
            raise self.damaged(f"{name}: {error}") from None

    def require_weights(self) -> Manifest:
        """Returns its manifest, once it is sure of every file that loading needs."""
        manifest = self.manifest()
        needed = [HEAD, TOKENIZER]
        if manifest.has_adapter:
            needed += [f"{ADAPTER}/adapter_config.json", f"{ADAPTER}/adapter_model.safetensors"]
        if manifest.has_full_weights:
            needed += [f"{BACKBONE}/config.json", f"{BACKBONE}/{INDEX}"]
        for name in needed:
            if not (self.folder / name).is_file():
                raise self.damaged(f"{name} is missing")
        return manifest

    def check_files(self) -> Manifest:
        """Checks a folder with no checksums for missing or truncated files, and returns its manifest."""
        manifest = self.require_weights()
        paths = {
            self.folder / TRAINED_STATES,
            *self.folder.rglob("*.safetensors"),
            *self.folder.rglob("*.json"),
        }
        if manifest.profile:
            paths.add(self.folder / NGRAMS)
        if manifest.words:
            paths.add(self.folder / WORDS)
        if manifest.topics and manifest.topics.limit is not None:
            paths.add(self.folder / TOPICS)
        if manifest.topics and manifest.topics.has_encoder:
            paths.add(self.folder / TOPIC_ENCODER / "config.json")
        for path in sorted(paths):
            try:
                if path.suffix == ".json":
                    json.loads(path.read_bytes())
                else:
                    with safe_open(path, "numpy"):
                        pass
            except (SafetensorError, OSError, ValueError) as error:
                raise self.damaged(f"{path.relative_to(self.folder)}: {error}") from None
        return manifest

    def match_modes(self) -> None:
        """Gives the tensor files a JSON file's mode: safetensors ignores the umask and writes owner-only."""
        usual = next(self.folder.glob("*.json"))
        for path in self.folder.rglob("*.safetensors"):
            if path.stat().st_nlink == 1:  # one that is shared with another checkpoint stays as it is
                shutil.copymode(usual, path)

    def damaged(self, reason: str) -> InputError:
        if self.converted_from:
            return InputError(f"{self.converted_from} is damaged, or does not fit its base ({reason}).")
        return InputError(
            f"The checkpoint {self.folder} is damaged ({reason}). Copy it again from its source."
        )


def recover_questions(
    checkpoint: Path, manifest: Manifest, validation_records: Callable[[], str]
) -> list[TrainedQuestion] | None:
    """Returns the trained questions of a checkpoint whose manifest lists none, or None if there are none.

    They are its recipe's and, if it was calibrated on others too, those of its validation records.
    """
    questions = _questions_in_recipe(checkpoint)

    def listed() -> set[str]:
        return {content_hash(trained.question) for trained in questions}

    def lacks_some() -> bool:
        return not listed().union(TYPES).issuperset(manifest.temperatures.profiles)

    if manifest.lineage.dataset and (not questions or lacks_some()):
        for trained in collect_questions(
            map(load_record_fields, filter(None, validation_records().split("\n")))
        ):
            if trained.varies or content_hash(trained.question) not in listed():
                questions.append(trained)
    if questions and lacks_some() and not any(trained.varies for trained in questions):
        questions += [TrainedQuestion.make_wildcard(kind) for kind in TYPES]
    return questions or None


def _questions_in_recipe(checkpoint: Path) -> list[TrainedQuestion]:
    """Returns the questions that the checkpoint's recipe names. A source of labelled records names none."""
    path = checkpoint / RECIPE
    if not path.is_file():
        return []
    questions = []
    with error_prefix(str(path)):
        recipe = load_json(path.read_bytes())
        try:
            for source in recipe["sources"]:
                for name, mapping in source["questions"].items():
                    varies = [part for part in _PARTS if mapping[f"{part}_from"]]
                    questions.append(TrainedQuestion.build(name, mapping, varies))
                    questions[-1].rewordings = mapping["rewordings"] or []
        except (AttributeError, KeyError, TypeError, ValueError):
            raise InputError("it is damaged. Copy the checkpoint again from its source.") from None
    return questions
