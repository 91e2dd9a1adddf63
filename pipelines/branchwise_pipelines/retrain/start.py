"""A student's first version, which has taken nothing over, and the names by which its teacher is asked."""

import re
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from branchwise.artifacts.ref import CHAMPION, AliasRef, BaseRef, VersionRef, parse_ref
from branchwise.contract.schema import validated
from branchwise.contract.trained import TrainedQuestion
from branchwise.errors import InputError, error_prefix
from branchwise.formats.manifest import Escalation, Manifest
from branchwise.formats.takeover import Takeover
from branchwise.loading.pinning import pin_endpoint, pin_target
from branchwise.loading.resolve import fetch_model
from branchwise.model.family import get_traits
from branchwise.model.spec import Precision
from branchwise.registry.aliases import Aliases
from branchwise.registry.versions import Registry
from branchwise.remote.address import is_url
from branchwise.storage.home import home
from branchwise.storage.scratch import scratch_folder
from branchwise_pipelines.recipe.teaching import SMALL_ENCODER
from branchwise_pipelines.retrain.folder import RetrainingFolder


class Started(NamedTuple):
    """A student whose champion escalates to the teacher."""

    name: str
    teachers_names: list[str]
    """Empty for an endpoint that lists none."""
    questions: list[TrainedQuestion]
    """Those that an endpoint answers by id."""


def _read_cards(teacher: Escalation, cards: list[dict[str, Any]]) -> tuple[list[str], list[TrainedQuestion]]:
    """Returns all the names of the endpoint's model that teaches, and its questions."""
    default = next((card for card in cards if card["name"] == teacher.model), None)
    if not default:
        return [], []
    names = [card["name"] for card in cards if card["description"] == default["description"]]
    with error_prefix(f"{teacher.to}/v1/models"):
        listed = (default.get("x_questions") or {}).items()
        return names, [validated(TrainedQuestion, {"id": name, "question": asked}) for name, asked in listed]


def start_learning(model: str, agreement: float, backbone: str | None, precision: Precision) -> Started:
    """Registers a blank student as champion, unless the champion has this teacher and this agreement."""
    if is_url(model):
        teacher, cards = pin_endpoint(model, precision)
        title = urlsplit(teacher.to).netloc
        names, questions = _read_cards(teacher, cards)
    else:
        teacher, questions = pin_target(model, precision), []
        local, ref = fetch_model(teacher.to), parse_ref(model)
        title = local.manifest.name
        names = [title, local.name, *([f"{title}@{ref.alias}"] if isinstance(ref, AliasRef) else [])]
    name = f"{re.sub(r'[^A-Za-z0-9._-]', '-', title).lstrip('._-')[:90] or 'model'}-student"

    registry = Registry()
    holder = Aliases(registry, name).holders.get(CHAMPION) if registry.find_model(name) else None
    champion = fetch_model(VersionRef(name, holder)).manifest if holder else None
    if champion and not champion.takeover:
        raise InputError(f"The registry has a model {name!r} that is no student. Rename it, or delete it.")
    blank = fetch_model(BaseRef(backbone)) if backbone else None
    is_current = (
        champion
        and champion.is_student_of(teacher, agreement)
        and (not blank or blank.manifest.spec.backbone == champion.spec.backbone)
    )
    if not is_current:
        _register_blank(name, backbone or SMALL_ENCODER, teacher, Takeover(agreement=agreement), holder)
    return Started(name, names, questions)


def _register_blank(
    name: str, backbone: str, teacher: Escalation, takeover: Takeover, holder: int | None
) -> None:
    from branchwise.artifacts import weights

    blank = fetch_model(BaseRef(backbone))
    if not get_traits(blank.manifest.spec).embeds_states:
        raise InputError(f"A student is a sentence encoder, and {backbone} is none.")
    manifest = Manifest(
        name=name, spec=blank.manifest.spec, weights="none", escalation=teacher, takeover=takeover
    )
    registry = Registry()
    with scratch_folder(home()) as scratch, registry.run(name, about=f"all to {teacher.to}") as run:
        weights.save(blank.load(), manifest, [], scratch)
        version = registry.register(scratch, run, {})
    folder = RetrainingFolder(name)
    folder.create()
    # Every answer in the log then counts as new, so the first pass need not wait.
    folder.remember(folder.recall().model_copy(update={"taught": {}}))
    Aliases(registry, name).promote(CHAMPION, version.version, holder, f"{teacher.to} answers everything.")
