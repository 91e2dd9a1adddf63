"""The gate: a version takes an alias only if a policy, or someone who gives a reason, lets it."""

from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from branchwise import assessment
from branchwise.assessment import Assessor
from branchwise.errors import BranchwiseError, InputError
from branchwise.evaluation import letters
from branchwise.evaluation.prediction import Placed
from branchwise.home import home
from branchwise.locate import locate
from branchwise.promotion import report
from branchwise.promotion.policy import Policy
from branchwise.promotion.review import Champion, from_lines, review
from branchwise.registry.aliases import CHAMPION, Aliases, Move, check_names
from branchwise.registry.versions import VALIDATION, Registry


def _validation_records(registry: Registry, uri: str) -> Placed:
    return from_lines(registry.evidence(registry.resolve(uri)).get(VALIDATION, ""), uri)


def champion_of(
    registry: Registry, name: str, alias: str = CHAMPION, with_records: bool = True
) -> Champion | None:
    holders = Aliases(registry, name).holders if registry.find_model(name) else {}
    if alias not in holders:
        return None
    uri = f"models:/{name}/{holders[alias]}"
    try:
        return Champion(uri, locate(uri), _validation_records(registry, uri) if with_records else ())
    except BranchwiseError as error:
        return Champion(uri, None, fault=str(error))


def promote(
    uri: str,
    policy: Policy,
    alias: str = CHAMPION,
    data: Path | None = None,
    reason: str | None = None,
    force: bool = False,
    is_dry_run: bool = False,
) -> dict[str, Any]:
    """The result's `promoted` says whether the alias now names the version."""
    check_names(alias, reason := (reason or "").strip() or None)
    if force and not reason:
        raise InputError("--force needs a --reason, which goes on the record.")
    registry, assessor = Registry(), Assessor()
    version = registry.resolve(uri)
    model, aliases = locate(version.uri), Aliases(registry, version.name)
    previous = aliases.holders.get(alias)
    records = (
        assessment.load_records(data, "validation") if data else _validation_records(registry, version.uri)
    )
    champion = champion_of(registry, version.name, alias, not data) if previous != version.version else None
    found = review(model, records, policy, champion, assessor)

    assessor.ask_by_letter(model, found.predictions, letters.DEFAULT_QUESTIONS)
    page = report.render(found, found.predictions, "the validation records")
    name = f"gate-{datetime.now(UTC):%Y%m%d-%H%M%S}.html"
    path = home() / "reports" / f"{version.name}-{version.version}-{name}"
    path.parent.mkdir(exist_ok=True)
    path.write_text(page, "utf-8")
    registry.run_of(version).log_text(page, name)

    promoted = not is_dry_run and (force or not found.failed)
    if promoted and not (previous == version.version and aliases.is_on_record(alias)):
        aliases.move(
            Move(
                action="force" if found.failed else "promote",
                alias=alias,
                version=version.version,
                previous=previous,
                reason=reason,
                failed_rules=[f"{rule.name}: {rule.detail}"[:300] for rule in found.failed[:10]],
            )
        )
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
