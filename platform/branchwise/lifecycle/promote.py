"""The gate: a version answers callers only if a policy, or someone who gives a reason, lets it."""

from datetime import UTC, datetime

from branchwise.artifacts.ref import CHAMPION, AliasRef
from branchwise.errors import BranchwiseError, InputError
from branchwise.formats.manifest import Manifest
from branchwise.lifecycle.evaluate import with_baseline
from branchwise.lifecycle.judge import champion_of, judge
from branchwise.lifecycle.policy import Policy, load_policy
from branchwise.lifecycle.predictor import LocalPredictor, Predictor
from branchwise.lifecycle.records import Data, load_records, validation_records
from branchwise.lifecycle.report.page import Report
from branchwise.lifecycle.results.versions import CanaryStarted, Promotion, Verdict
from branchwise.loading.resolve import fetch_model
from branchwise.registry.aliases import Aliases, Canary, abridged, check_names
from branchwise.registry.transfer import NO_RECORDS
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
    if not (previous == version.version == aliases.holders.get(alias) and aliases.is_on_record(alias)):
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
    reason = _checked_reason(alias, reason, force)
    registry = Registry()
    version = registry.resolve(uri)
    previous = Aliases(registry, version.name).holders.get(alias)
    verdict, report = _judge_version(registry, version, alias, previous, policy, data, predictor)
    promoted = False
    if not is_dry_run:
        promoted = promote(version, verdict, alias, previous, reason, force, is_verified=True)
    return Promotion(
        **dict(verdict), alias=str(AliasRef(version.name, alias)), promoted=promoted, report=report
    )


def start_canary(
    uri: str,
    alias: str,
    share: float,
    is_shadow: bool,
    policy: Policy | None = None,
    data: Data | None = None,
    reason: str | None = None,
    force: bool = False,
    predictor: Predictor | None = None,
) -> CanaryStarted:
    """Tries a version out beside the alias's holder. Unless it is a shadow, it is judged as by `gate`."""
    reason = _checked_reason(alias, reason, force)
    registry = Registry()
    version = registry.resolve(uri)
    aliases = Aliases(registry, version.name)
    if registry.resolve(AliasRef(version.name, alias)).ref == version.ref:
        raise InputError(f"{version.uri} holds the alias {alias!r} already. Try out another version.")
    if not (Manifest.read(registry.fetch(version)).calibration or is_shadow):
        raise InputError(f"{version.uri} is not calibrated, so it may only be a --shadow.")
    canary = Canary(version=version.version, share=share, is_shadow=is_shadow, reason=reason)
    result = CanaryStarted(model=version.uri, share=share, is_shadow=is_shadow)
    if not is_shadow:
        holder = aliases.holders.get(alias)
        verdict, result.report = _judge_version(
            registry, version, alias, holder, policy or load_policy(), data, predictor
        )
        registry.note_verdict(version, verdict.passed)
        if not (verdict.passed or force):
            raise BranchwiseError(
                f"{verdict.explanation}\nThe gate refuses {version.uri} as a canary: see {result.report}. "
                "Try it as a --shadow, or overrule the gate with --force --reason TEXT."
            )
        result.failed_rules = verdict.failed_rules
        canary.failed_rules = abridged(verdict.failed_rules)
    aliases.set_canary(alias, canary)
    # The model's tag ends with the trial.
    registry.run_of(version).log_text(canary.model_dump_json(), f"canary-{canary.when:%Y%m%d-%H%M%S}.json")
    return result


def _checked_reason(alias: str, reason: str | None, force: bool) -> str | None:
    reason = (reason or "").strip() or None
    check_names(alias, reason)
    if force and not reason:
        raise InputError("--force needs a --reason, which goes on the record.")
    return reason


def _judge_version(
    registry: Registry,
    version: Version,
    alias: str,
    holder: int | None,
    policy: Policy,
    data: Data | None,
    predictor: Predictor | None,
) -> tuple[Verdict, str]:
    """Judges the version against the alias's holder. Returns the verdict, and where its report is."""
    predictor = predictor or LocalPredictor()
    registry.verify(version)  # before minutes go on judging a copy that only this machine has
    model = fetch_model(version.ref)
    records = load_records(data, "validation") if data else validation_records(registry, version.uri)
    champion = None
    if holder != version.version:
        champion = champion_of(registry, version.name, alias, not data)
    judgement = judge(model, records, policy, champion, predictor)
    if not records:
        judgement.notes.append(f"{version.uri} keeps no validation records. {NO_RECORDS}")

    predictions = judgement.predictions
    evaluation = with_baseline(model, predictions, predictor) if predictions else None
    shown = str(data or "the validation records")
    judged_on = f"{shown}, under the policy given to promote"
    page = Report.of(judgement, predictions, shown, judged_on, evaluation).html()
    name = f"gate-{datetime.now(UTC):%Y%m%d-%H%M%S}.html"
    path = storage() / "reports" / f"{version.name}-{version.version}-{name}"
    path.write_bytes(page.encode())
    registry.run_of(version).log_text(page, name)
    return judgement.verdict, str(path)
