"""The gate: a version takes an alias only if a policy, or someone who gives a reason, lets it."""

from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

from branchwise import assessment
from branchwise.assessment import Assessor
from branchwise.errors import BranchwiseError, InputError
from branchwise.evaluation import letters
from branchwise.evaluation.prediction import Placed
from branchwise.locate import locate
from branchwise.promotion import report
from branchwise.promotion.policy import Policy
from branchwise.promotion.review import Champion, review
from branchwise.registry import validation_records
from branchwise.registry.aliases import CHAMPION, Aliases, check_names
from branchwise.registry.versions import Registry
from branchwise.storage import storage

MOST_PREDECESSORS = 20


def _every_task(registry: Registry, uri: str, earlier: list[str]) -> Placed:
    """A champion may still serve a task for which only a predecessor has records."""
    records = list(validation_records.of_version(registry, uri))
    for other in earlier[:MOST_PREDECESSORS]:
        with suppress(InputError):  # it has been deleted
            known = {record.task for _, record in records}
            records += [
                placed
                for placed in validation_records.of_version(registry, other)
                if placed[1].task not in known
            ]
    return records


def champion_of(
    registry: Registry, name: str, alias: str = CHAMPION, with_records: bool = True
) -> Champion | None:
    if not registry.find_model(name) or alias not in (aliases := Aliases(registry, name)).holders:
        return None
    uri = f"models:/{name}/{aliases.holders[alias]}"
    earlier = dict.fromkeys(f"models:/{name}/{move.version}" for move in reversed(aliases.history(alias)))
    try:
        return Champion(uri, locate(uri), _every_task(registry, uri, list(earlier)) if with_records else ())
    except BranchwiseError as error:
        return Champion(uri, None, fault=str(error))


def promote(
    uri: str,
    policy: Policy,
    alias: str = CHAMPION,
    data: assessment.Data | None = None,
    reason: str | None = None,
    force: bool = False,
    is_dry_run: bool = False,
    assessor: Assessor | None = None,
) -> dict[str, Any]:
    """The result's `promoted` says whether the alias now names the version."""
    check_names(alias, reason := (reason or "").strip() or None)
    if force and not reason:
        raise InputError("--force needs a --reason, which goes on the record.")
    registry, assessor = Registry(), assessor or Assessor()
    registry.verify(version := registry.resolve(uri))
    model, aliases = locate(version.uri), Aliases(registry, version.name)
    previous = aliases.holders.get(alias)
    records = (
        assessment.load_records(data, "validation")
        if data
        else validation_records.of_version(registry, version.uri)
    )
    champion = champion_of(registry, version.name, alias, not data) if previous != version.version else None
    found = review(model, records, policy, champion, assessor)

    judged_on = str(data or "the validation records")
    assessor.ask_by_letter(model, found.predictions, letters.DEFAULT_QUESTIONS)
    page = report.render(
        found, found.predictions, judged_on, f"{judged_on}, under the policy given to promote"
    )
    name = f"gate-{datetime.now(UTC):%Y%m%d-%H%M%S}.html"
    path = storage() / "reports" / f"{version.name}-{version.version}-{name}"
    path.write_bytes(page.encode())
    registry.run_of(version).log_text(page, name)

    if not is_dry_run:
        registry.note_verdict(version, has_passed=not found.failed)
    promoted = not is_dry_run and (force or not found.failed)
    if promoted and not (previous == version.version and aliases.is_on_record(alias)):
        failed = [f"{rule.name}: {rule.detail}" for rule in found.failed]
        aliases.promote(alias, version.version, previous, reason, failed)
    return {
        "model": version.uri,
        "alias": f"models:/{version.name}@{alias}",
        "champion": found.champion,
        "passed": not found.failed,
        "promoted": promoted,
        "report": str(path),
        "rules": [asdict(rule) for rule in found.rules],
        "notes": found.notes,
    }
