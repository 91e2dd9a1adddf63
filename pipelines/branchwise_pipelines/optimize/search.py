"""The search: every precision, and then fewer and fewer layers, each with and without a words tier."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from branchwise.artifacts.backbones import with_layers
from branchwise.artifacts.ref import VersionRef
from branchwise.contract.records import Record
from branchwise.errors import InputError, error_prefix
from branchwise.lifecycle.fit import fit, fit_temperatures, warn_if_doubtful
from branchwise.lifecycle.held_out import note_fitted
from branchwise.lifecycle.predictor import LocalPredictor
from branchwise.lifecycle.promises import warn_of_unproven
from branchwise.lifecycle.records import Data
from branchwise.lifecycle.results.comparison import Optimization
from branchwise.lifecycle.results.evaluation import headline
from branchwise.lifecycle.revisions import store, write_new_folder
from branchwise.lifecycle.words import let_words_answer
from branchwise.loading.resolve import ResolvedModel, fetch_model
from branchwise.model.compute import suited_precisions
from branchwise.model.spec import NumberFormat
from branchwise.quality import truth
from branchwise.quality.metrics import summarise, tabulate
from branchwise.quality.results import Metrics
from branchwise.storage.home import home
from branchwise.storage.scratch import scratch_folder
from branchwise_pipelines.optimize.distillation import Distillation, drop_layers
from branchwise_pipelines.optimize.roles import RecordRoles, assign_roles
from branchwise_pipelines.optimize.trials import (
    Candidate,
    assess,
    count_layers,
    measure,
    note_speed,
    time_candidate,
    time_words,
)
from branchwise_pipelines.optimize.words import FittedWords, WordsTrial, estimate_loss

SHARES_OF_DEPTH = (5 / 6, 2 / 3, 1 / 2, 1 / 3)
# A smaller gain may be the noise of timing, and is not worth a new version.
MIN_SPEED_UP = 1.1
FINALISTS = 3
RUN_OFFS = 2
# The words get these shares of the loss that a candidate leaves, until the whole is within the limits.
SHARES_OF_LOSS = (1, 1 / 2, 1 / 4)

logger = logging.getLogger(__name__)


def choose_depths(model: ResolvedModel, asked: Sequence[int]) -> list[int]:
    """Returns the depths to try, the deepest first."""
    spec, tuned, whole = model.manifest.spec, model.tuned_backbone(), count_layers(model)
    depths = set(asked)
    with error_prefix("--layers"):
        for depth in asked:
            with_layers(spec, depth, tuned)
    for share in () if asked else SHARES_OF_DEPTH:
        depth = max(1, round(share * whole))
        with suppress(InputError):  # a hybrid needs a layer that attends
            with_layers(spec, depth, tuned)
            depths.add(depth)
    return sorted(depths - {whole}, reverse=True)


def _can_judge_depths(roles: RecordRoles, data: Data, are_asked: bool) -> bool:
    """Whether the records can judge fewer layers. If not, it says why, or refuses depths that were asked."""
    if roles.is_cross_validated:
        need = (
            f"The model trained on the rows of {data}, so they cannot judge fewer layers. For that, give new "
            "labelled rows, or train with splits.cross_validate=false splits.validation=0.15 "
            "splits.calibration=0.15 splits.test=0.1."
        )
        if are_asked:
            raise InputError(need)
        logger.info("%s Only the precision and a words tier are tried.", need)
        return False
    if roles.covers_the_model or (are_asked and not roles.unasked):
        return True
    unasked = ", ".join(map(repr, roles.unasked[:5]))
    gap = f"never asks {unasked}" if unasked else "cannot ask everything"
    risk = f"{data} {gap}, and removing layers keeps only the answers that are measured."
    if are_asked:
        raise InputError(f"{risk} Give records that ask every question, or leave out --layers.")
    logger.info("%s So no layer is dropped, and the temperatures stay.", risk)
    return False


class Search:
    """The candidates that have been measured, of which the first is the parent."""

    def __init__(self, parent: ResolvedModel, roles: RecordRoles, max_loss: float, steps: int) -> None:
        self._roles = roles
        self._max_loss = max_loss
        self._steps = steps if roles.distillation else 0
        self.parent = measure(parent, roles)
        self.candidates = [self.parent]

    def _is_within(self, candidate: Candidate) -> bool:
        return candidate.trial.loss <= self._max_loss and not candidate.trial.is_worse_calibrated

    def _pick_fastest(self, candidates: Sequence[Candidate]) -> Candidate:
        return max(filter(self._is_within, candidates), key=lambda candidate: candidate.trial.speed_up)

    def _try(self, model: ResolvedModel, precision: NumberFormat, is_distilled: bool = False) -> Candidate:
        model = model.with_manifest(precision=precision, words=None)
        self.candidates.append(measure(model, self._roles, self.parent, is_distilled))
        return self.candidates[-1]

    @cached_property
    def _distillation(self) -> Distillation:
        logger.info("Distilling from the parent's answers to %d records", len(self._roles.distillation))
        return Distillation(
            self._pick_plain(self.parent.trial.layers).model, self._roles.distillation, self._steps
        )

    def _pick_plain(self, layers: int) -> Candidate:
        """Returns the fastest with no words at that depth or, if none is within the limits, the best."""
        plain = [each for each in self.candidates if each.trial.layers == layers and not each.trial.words]
        if any(map(self._is_within, plain)):
            return self._pick_fastest(plain)
        return min(plain, key=lambda candidate: candidate.trial.loss)

    def run(self, depths: Sequence[int], scratch: Path) -> None:
        speeds = {}
        for precision in suited_precisions():
            is_own = precision == self.parent.trial.precision and not self.parent.trial.words
            tried = self.parent if is_own else self._try(self.parent.model, precision)
            speeds[precision] = tried.trial.speed_up
        fastest_first = sorted(speeds, key=speeds.__getitem__, reverse=True)
        layers = self.parent.trial.layers
        whole = self._pick_plain(layers)
        has_words = self._try_words(whole, whole, scratch / "words")
        if not has_words and whole is not self.parent and not self.parent.trial.words:
            # The parent's own precision leaves the words more of the allowed loss.
            self._try_words(self.parent, self.parent, scratch / "parent-words")

        # Each depth starts from the last, which has less to make up than one from the parent would.
        model = self.parent.model.with_manifest(words=None)
        for depth in depths:
            best_speed = (self.chosen() or self.parent).trial.speed_up
            if not has_words and max(speeds.values()) * layers / depths[-1] < best_speed:
                return  # words at a greater depth are faster than any depth without them
            shorter = drop_layers(model, depth, scratch / f"{depth}")
            if not self._is_within(self._try(shorter, fastest_first[0])):
                is_distilled = bool(self._steps)
                untried = fastest_first[1:]
                if is_distilled:
                    shorter = drop_layers(model, depth, scratch / f"{depth}-distilled", self._distillation)
                    untried = fastest_first
                plain = [each for each in self.candidates if self._is_within(each) and not each.trial.words]
                plain_speed = max((each.trial.speed_up for each in plain), default=0)
                hopeful = (each for each in untried if speeds[each] * layers / depth > plain_speed)
                if not any(self._is_within(self._try(shorter, each, is_distilled)) for each in hopeful):
                    return
            has_words = self._try_words(self._pick_plain(depth), whole, scratch / f"{depth}-words")
            model = shorter

    @cached_property
    def _words(self) -> FittedWords | None:
        return FittedWords.fit(self._pick_plain(self.parent.trial.layers).model, self._roles.for_words)

    def _try_words(self, base: Candidate, whole: Candidate, folder: Path) -> bool:
        """Puts words before `base`. `whole` is the backbone at full depth. Returns whether they may stay."""
        temperatures = whole.model.manifest.temperatures
        lost = (
            estimate_loss(whole.predictions, base.predictions, temperatures) + max(0, whole.trial.loss) / 100
        )
        spare = self._max_loss / 100 - lost
        if not (spare > 0 and self._words):
            return False
        model = self._words.attach(base.model, folder)
        if time_words(model, self._roles) * base.trial.records_a_second > 1 / MIN_SPEED_UP:
            return False
        trial = WordsTrial(model.with_manifest(calibration=temperatures), whole.predictions)
        tried = None
        tiers = (trial.set_thresholds(share * spare, self._words.probes) for share in SHARES_OF_LOSS)
        for words in filter(None, tiers):
            model = model.with_manifest(words=words)
            predictions = let_words_answer(model, base.predictions)
            tried = assess(model, predictions, self._roles, self.parent, base.trial.is_recovered)
            if self._is_within(tried):
                break
        if tried:
            time_candidate(tried, self._roles)
            note_speed(tried, self.parent)
            self.candidates.append(tried)
        return bool(tried and self._is_within(tried))

    def run_off(self) -> None:
        """Times the parent and the finalists again in turn, since a slow spell may have fallen on one."""
        within = filter(self._is_within, self.candidates[1:])
        finalists = sorted(within, key=lambda candidate: candidate.trial.speed_up)[-FINALISTS:]
        logger.info("Timing the best again")
        for _ in range(RUN_OFFS if finalists else 0):
            for candidate in (self.parent, *finalists):
                time_candidate(candidate, self._roles)
        for candidate in self.candidates:
            candidate.trial.speed_up = candidate.trial.records_a_second / self.parent.trial.records_a_second

    def chosen(self) -> Candidate | None:
        fastest = self._pick_fastest(self.candidates)
        return fastest if fastest.trial.speed_up >= MIN_SPEED_UP else None


def _test(model: ResolvedModel, roles: RecordRoles) -> Metrics:
    predictions = LocalPredictor().predict_alone(model, roles.test)
    return summarise(tabulate(predictions, model.manifest.temperatures))


def _store(chosen: Candidate, roles: RecordRoles, tested: Metrics | None) -> str:
    shuffled = sorted((record for _, record in roles.distillation), key=Record.state_hash)
    model = note_fitted(chosen.model, "weights", roles.held_out)
    # Every candidate was judged with its temperatures.
    model = fit(
        model, replace(chosen.fit_data, trained=shuffled, promised=roles.promised), [fit_temperatures]
    )
    warn_of_unproven(model.manifest)
    model = model.with_manifest(lineage=model.manifest.lineage.model_copy(update={"parent": model.uri}))
    if not isinstance(model.ref, VersionRef):
        return write_new_folder(model)
    metrics = {f"optimize.{name}": getattr(chosen.trial, name) for name in ("speed_up", "loss")}
    if tested and not model.manifest.escalation:  # its figures are of the small model alone
        metrics |= headline(tested, "test", bool(truth.list_teachers(chosen.fit_data.predictions)))
    change = f"optimised to {chosen.trial.layers} layers in {chosen.trial.precision}"
    change += ", behind words" * bool(chosen.trial.words)
    return store(model, change, metrics, chosen.fitted_on)


def optimize(
    name: str, data: Data, max_loss: float, layers: Sequence[int], steps: int, is_dry_run: bool = False
) -> Optimization:
    """Stores the fastest candidate that loses at most `max_loss` points. `steps` distil each depth."""
    parent = fetch_model(name)
    runs_here = True
    try:
        parent.compute("auto")
    except InputError:
        runs_here = False
        logger.warning(
            "Warning: this machine cannot run %s, so fp32 is the start.", parent.manifest.precision
        )
        parent = parent.with_manifest(precision="fp32")
    depths = choose_depths(parent, layers)
    roles = assign_roles(data, parent)
    if depths and not _can_judge_depths(roles, data, are_asked=bool(layers)):
        depths = []
    if depths and steps and not roles.distillation:
        logger.warning("Warning: too few records are left to distil on. Give the training rows too.")
    with scratch_folder(home()) as scratch:
        search = Search(parent, roles, max_loss, steps)
        search.run(depths, scratch)
        search.run_off()
        chosen = search.chosen() or (None if runs_here else search.parent)
        result = Optimization(
            model=parent.uri,
            parent=parent.uri,
            questions=len(search.parent.predictions),
            max_loss=max_loss,
            trials=[candidate.trial for candidate in search.candidates],
            chosen=search.candidates.index(chosen) if chosen else None,
        )
        if teachers := truth.list_teachers(search.parent.predictions):
            result.agreement_with = teachers
        if not chosen:
            logger.info(
                "Nothing is %gx as fast within %g points, so the model stays as it is.",
                MIN_SPEED_UP,
                max_loss,
            )
            return result
        warn_if_doubtful(chosen.model.manifest.temperatures)
        if roles.test:
            logger.info("Scoring the test split")
            result.test = {"parent": _test(parent, roles), "chosen": _test(chosen.model, roles)}
        if not is_dry_run:
            result.model = _store(chosen, roles, result.test.get("chosen"))
    return result
