"""The gate: a version takes an alias only if a policy, or someone who gives a reason, lets it."""

from datetime import UTC, datetime

from branchwise.artifacts.ref import CHAMPION, AliasRef
from branchwise.errors import InputError
from branchwise.lifecycle.evaluate import with_baseline
from branchwise.lifecycle.judge import champion_of, judge
from branchwise.lifecycle.policy import Policy
from branchwise.lifecycle.predictor import LocalPredictor, Predictor
from branchwise.lifecycle.records import Data, load_records, validation_records
from branchwise.lifecycle.report.page import Report
from branchwise.lifecycle.resolve import fetch_model
from branchwise.lifecycle.results.versions import Promotion, Verdict
from branchwise.registry.aliases import Aliases, check_names
from branchwise.registry.versions import Registry, Version
from branchwise.storage.location import storage


def promote(
    version: Version,
    verdict: Verdict,
    alias: str,
    previous: int | None,
    reason: str | None = None,
    force: bool = False,
    is_verified: bool = False,
) -> bool:
    """Records the verdict, and moves the alias if it allows. Returns whether the alias names the version.

    `previous` held the alias when the version was judged. If another does by now, the move is refused.
    `is_verified` says that the caller has just checked the stored files, which takes a whole download.
    """
    registry = Registry()
    registry.note_verdict(version, verdict.passed)
    if not (verdict.passed or force):
        return False
    if not is_verified:
        registry.verify(version)
    aliases = Aliases(registry, version.name)
    if not (previous == version.version and aliases.is_on_record(alias)):
        aliases.promote(alias, version.version, previous, reason, verdict.failed_rules)
    return True


def gate(
    uri: str,
    policy: Policy,
    alias: str = CHAMPION,
    data: Data | None = None,
    reason: str | None = None,
    force: bool = False,
    is_dry_run: bool = False,
    predictor: Predictor | None = None,
) -> Promotion:
    """Judges a version on `data` or on its own validation records, reports on it, and promotes it."""
    reason = (reason or "").strip() or None
    check_names(alias, reason)
    if force and not reason:
        raise InputError("--force needs a --reason, which goes on the record.")
    predictor = predictor or LocalPredictor()
    registry = Registry()
    version = registry.resolve(uri)
    registry.verify(version)  # before minutes go on judging a copy that only this machine has
    model = fetch_model(version.ref)
    previous = Aliases(registry, version.name).holders.get(alias)
    records = load_records(data, "validation") if data else validation_records(registry, version.uri)
    champion = None
    if previous != version.version:
        champion = champion_of(registry, version.name, alias, not data)
    judgement = judge(model, records, policy, champion, predictor)

    predictions = judgement.predictions
    evaluation = with_baseline(model, predictions, predictor) if predictions else None
    shown = str(data or "the validation records")
    judged_on = f"{shown}, under the policy given to promote"
    page = Report.of(judgement, predictions, shown, judged_on, evaluation).html()
    name = f"gate-{datetime.now(UTC):%Y%m%d-%H%M%S}.html"
    path = storage() / "reports" / f"{version.name}-{version.version}-{name}"
    path.write_bytes(page.encode())
    registry.run_of(version).log_text(page, name)

    verdict = judgement.verdict
    promoted = False
    if not is_dry_run:
        promoted = promote(version, verdict, alias, previous, reason, force, is_verified=True)
    return Promotion(
        **dict(verdict), alias=str(AliasRef(version.name, alias)), promoted=promoted, report=str(path)
    )
