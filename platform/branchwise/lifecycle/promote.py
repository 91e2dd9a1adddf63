"""The gate: a version answers callers only if a policy, or someone who gives a reason, lets it."""

import logging
from dataclasses import dataclass
from datetime import UTC, datetime

from branchwise.artifacts.ref import CHAMPION, AliasRef
from branchwise.errors import BranchwiseError, InputError
from branchwise.formats.manifest import Manifest
from branchwise.lifecycle.evaluate import with_baseline
from branchwise.lifecycle.judge import find_champion, judge
from branchwise.lifecycle.policy import Policy, load_policy
from branchwise.lifecycle.predictor import LocalPredictor, Predictor
from branchwise.lifecycle.records import Data, gate_records, load_records
from branchwise.lifecycle.report.page import Report
from branchwise.lifecycle.results.versions import CanaryStarted, Promotion, Verdict
from branchwise.loading.resolve import fetch_model
from branchwise.registry.aliases import Aliases, Canary, abridged, check_names
from branchwise.registry.transfer import NO_RECORDS
from branchwise.registry.versions import Registry, Version
from branchwise.storage.location import storage

logger = logging.getLogger(__name__)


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


def promote_once(registry: Registry, version: Version, verdict: Verdict, alias: str, reason: str) -> None:
    """Promotes, unless it has before: a repeated run must not undo a rollback or a later promotion."""
    if any(move.version == version.version for move in Aliases(registry, version.name).history(alias)):
        logger.info("%s has been the %s before, so the alias stays where it is.", version.uri, alias)
        return
    previous = registry.resolve(verdict.champion).version if verdict.champion else None
    try:
        promote(version, verdict, alias, previous, reason)
    except BranchwiseError as error:
        raise BranchwiseError(
            f"{error}\n{version.uri} is registered. To judge it again: "
            f"branchwise models promote {version.uri} --alias {alias}"
        ) from None
    replaced = f", in place of {verdict.champion}" if previous not in (None, version.version) else ""
    logger.info("The gate passed %s. It is now the %s%s.", version.uri, alias, replaced)


@dataclass
class Gate:
    """The terms on which a version may answer an alias's callers."""

    policy: Policy
    alias: str = CHAMPION
    data: Data | None = None
    """What to judge on, in place of the version's validation records."""
    reason: str | None = None
    force: bool = False
    predictor: Predictor | None = None

    def __post_init__(self) -> None:
        self.reason = (self.reason or "").strip() or None
        check_names(self.alias, self.reason)
        if self.force and not self.reason:
            raise InputError("--force needs a --reason, which goes on the record.")

    def promote(self, uri: str, is_dry_run: bool = False) -> Promotion:
        """Judges a version, reports on it, and gives it the alias."""
        registry = Registry()
        version = registry.resolve(uri)
        holder = Aliases(registry, version.name).holders.get(self.alias)
        verdict, report = self._judge(version, holder)
        promoted = not is_dry_run and promote(
            version, verdict, self.alias, holder, self.reason, self.force, is_verified=True
        )
        alias = str(AliasRef(version.name, self.alias))
        return Promotion(**dict(verdict), alias=alias, promoted=promoted, report=report)

    def start_canary(self, uri: str, share: float, is_shadow: bool) -> CanaryStarted:
        """Tries a version out beside the alias's holder. Unless it is a shadow, it is judged first."""
        registry = Registry()
        version = registry.resolve(uri)
        aliases = Aliases(registry, version.name)
        if registry.resolve(AliasRef(version.name, self.alias)).ref == version.ref:
            raise InputError(
                f"{version.uri} holds the alias {self.alias!r} already. Try out another version."
            )
        if not (Manifest.read(registry.fetch(version)).calibration or is_shadow):
            raise InputError(f"{version.uri} is not calibrated, so it may only be a --shadow.")
        canary = Canary(version=version.version, share=share, is_shadow=is_shadow, reason=self.reason)
        result = CanaryStarted(model=version.uri, share=share, is_shadow=is_shadow)
        if not is_shadow:
            verdict, result.report = self._judge(version, aliases.holders.get(self.alias))
            registry.note_verdict(version, verdict.passed)
            if not (verdict.passed or self.force):
                raise BranchwiseError(
                    f"{verdict.explanation}\nThe gate refuses {version.uri} as a canary: see "
                    f"{result.report}. Try it as a --shadow, or overrule the gate with --force --reason TEXT."
                )
            result.failed_rules = verdict.failed_rules
            canary.failed_rules = abridged(verdict.failed_rules)
        aliases.set_canary(self.alias, canary)
        # The model's tag ends with the trial.
        name = f"canary-{canary.when:%Y%m%d-%H%M%S}.json"
        registry.get_run(version).log_text(canary.model_dump_json(), name)
        return result

    def _judge(self, version: Version, holder: int | None) -> tuple[Verdict, str]:
        """Judges the version against the alias's holder. Returns the verdict, and where its report is."""
        registry = Registry()
        predictor = self.predictor or LocalPredictor()
        registry.verify(version)  # before minutes go on judging a copy that only this machine has
        model = fetch_model(version.ref).as_judged()
        records = load_records(self.data, "validation") if self.data else gate_records(model)
        champion = None
        if holder != version.version:
            champion = find_champion(registry, version.name, self.alias, not self.data)
        judgement = judge(model, records, self.policy, champion, predictor)
        if not records:
            judgement.notes.append(f"{version.uri} keeps no validation records. {NO_RECORDS}")

        predictions = judgement.predictions
        evaluation = with_baseline(model, predictions, predictor) if predictions else None
        shown = str(self.data or "the validation records")
        judged_on = f"{shown}, under the {'default' if self.policy == load_policy() else 'given'} policy"
        page = Report.build(judgement, predictions, shown, judged_on, evaluation).html()
        name = f"gate-{datetime.now(UTC):%Y%m%d-%H%M%S}.html"
        path = storage() / "reports" / f"{version.name}-{version.version}-{name}"
        path.write_bytes(page.encode())
        registry.get_run(version).log_text(page, name)
        return judgement.verdict, str(path)
