"""Judging a model by a policy: on its answers, on its checks, and against the champion."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from statistics import fmean
from typing import TYPE_CHECKING, Self

from branchwise.artifacts.ref import CHAMPION, VersionRef
from branchwise.contract.hashing import content_key
from branchwise.contract.records import SourcedRecords, select_questions
from branchwise.errors import BranchwiseError, InputError
from branchwise.formats.erasures import LIVE_TASK
from branchwise.lifecycle import menus, name_changes, rules
from branchwise.lifecycle.policy import Policy
from branchwise.lifecycle.predictor import Predictor
from branchwise.lifecycle.question_rules import judge_questions
from branchwise.lifecycle.records import fair_records, pooled, unseen, validation_records
from branchwise.lifecycle.report.sentences import CROSS_VALIDATED, list_names
from branchwise.lifecycle.results.versions import Rule
from branchwise.lifecycle.rules import Judgement
from branchwise.lifecycle.takeover import judge_takeover
from branchwise.loading.resolve import ResolvedModel, fetch_model
from branchwise.quality import truth
from branchwise.quality.predictions import Prediction

if TYPE_CHECKING:
    from branchwise.registry.versions import Registry

MAX_PREDECESSORS = 20

# Questions count as unchanged if this share of a sample's answers is. Another precision changes a few.
MIN_UNCHANGED = 0.98
MAX_SAMPLED_RECORDS = 500

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Champion:
    """The version that holds an alias, and its validation records."""

    uri: str
    model: ResolvedModel | None
    records: SourcedRecords = ()
    fault: str | None = None
    """Why there is no `model`."""

    def fetched_here(self) -> Self:
        try:
            return replace(self, model=self.model.fetched_here() if self.model else None)
        except BranchwiseError as error:
            return replace(self, model=None, fault=str(error))


def find_champion(
    registry: "Registry", name: str, alias: str = CHAMPION, with_records: bool = True
) -> Champion | None:
    from branchwise.registry.aliases import Aliases

    if not registry.find_model(name):
        return None
    aliases = Aliases(registry, name)
    if alias not in aliases.holders:
        return None
    uri = str(VersionRef(name, aliases.holders[alias]))
    earlier = dict.fromkeys(str(VersionRef(name, move.version)) for move in reversed(aliases.history(alias)))
    try:
        model = fetch_model(uri)
        return Champion(uri, model, _every_task(registry, uri, list(earlier)) if with_records else ())
    except BranchwiseError as error:
        return Champion(uri, None, fault=str(error))


def _every_task(registry: "Registry", uri: str, earlier: list[str]) -> SourcedRecords:
    """Returns the champion's records, and its predecessors' for other tasks, which it may still serve."""
    records = list(validation_records(registry, uri))
    for other in earlier[:MAX_PREDECESSORS]:
        with suppress(InputError):  # it has been deleted
            known = {record.task for _, record in records}
            stored = validation_records(registry, other)
            records += [(place, record) for place, record in stored if record.task not in known]
    return records


def _judge_costs(result: Judgement, champion: ResolvedModel, policy: Policy) -> None:
    """Notes or fails the champion's costs that the model lacks, since callers would lose `x_action`."""
    model = result.model
    asked = [known.question for known in champion.manifest.policies] + list(model.questions.by_id.values())
    modernise = model.questions.taxonomy.modernise
    lost: list[str] = []
    for question in asked:
        champion_costs = champion.questions.standing(champion.questions.taxonomy.modernise(question)).policy
        if champion_costs and not model.questions.standing(modernise(question)).policy:
            lost.append(repr(champion_costs.name))
    names = ", ".join(dict.fromkeys(lost))
    detail = (
        f"The champion has costs for {names}, and it has none: x_action would go. Add them with "
        "`branchwise thresholds`."
    )
    if changed := [
        old.id for old, _, _ in name_changes.find_undeclared(champion, model) if repr(old.id) in lost
    ]:
        detail = (
            f"The champion has costs for {names}, and x_action would go for its callers: the menu of "
            f"{changed[0]!r} has changed, and no `label_map` says how. The notes have the lines to add."
        )
    if policy.keeps_costs and champion.manifest.policies:
        result.rules.append(Rule("keeps_costs", not lost, detail if lost else "It has all the champion's."))
    elif lost:
        result.notes.append(detail)


def _judge_anchored(result: Judgement, records: SourcedRecords, policy: Policy, predictor: Predictor) -> None:
    """Compares the model with its start, on the tasks on which training held it near that."""
    model = result.model
    anchor = model.manifest.lineage.anchor
    if not anchor or (policy.anchored.accuracy is None and policy.anchored.nll is None):
        return
    logger.info("Comparing it with its start, %s", anchor.model)
    try:
        start = fetch_model(anchor.model)
        seen = model.trained_states() | start.trained_states()
        shared = [(place, record) for place, record in unseen(records, seen) if record.task in anchor.tasks]
        start_answers = (
            menus.predict_across(predictor, start, shared, menus.find_menus(start, model)) if shared else []
        )
    except BranchwiseError as error:
        result.rules.append(Rule("anchored", False, f"It cannot be compared with {anchor.model}. {error}"))
        return
    for task in sorted(set(anchor.tasks) - {record.task for _, record in shared}):
        result.notes.append(f"The anchored task {task!r} has no held-out records here, and is not compared.")
    answers = [
        prediction
        for prediction in result.predictions
        if prediction.record.task in anchor.tasks and not prediction.record.is_among(seen)
    ]
    if shared:
        gaps = rules.compare(
            (answers, model.manifest), (start_answers, start.manifest), None, policy.anchored
        )
        result.rules += [gap.rule(policy, is_anchored=True) for gap in gaps]


def _write_notes(model: ResolvedModel, answered: list[Prediction], judged: list[Prediction]) -> Iterator[str]:
    """Yields what a reader must know of whose answers were judged, and against what."""
    real, taught = truth.real_and_taught(answered)
    if truth.list_teachers(judged):
        count = f"only {len(real)}" if real else "no"
        yield f"It has {count} real held-out labels, so it is judged on its agreement with the teacher."
    elif taught:
        unchecked = sorted({each.question_id for each in taught} - {each.question_id for each in real})
        yield (
            f"Its agreement with the teacher, which is not judged, is {truth.share_right(taught):.3f} on "
            f"{len(taught):,} more questions."
        )
        if unchecked:
            yield f"It has no real held-out labels for {list_names(unchecked)}."
    if folded := sum(prediction.is_cross_validated for prediction in judged):
        some = f"It trained on {folded:,} of the {len(judged):,} cases, so their answers are cross-validated."
        yield CROSS_VALIDATED if folded == len(judged) else some
    if model.manifest.escalation and judged:
        share = fmean(prediction.is_escalated for prediction in judged)
        yield f"It is judged together with {model.manifest.escalation.to}, which answered {share:.1%}."


def _is_covered(
    records: SourcedRecords,
    shared: SourcedRecords,
    models: Sequence[ResolvedModel],
    predictor: Predictor,
) -> bool:
    """Whether each of a task's questions is compared on live traffic, or is answered as it was before."""
    live = [record for _, record in shared if record.task == LIVE_TASK]
    compared = {content_key(question) for record in live for question in record.questions.values()}
    others = select_questions(
        records[:MAX_SAMPLED_RECORDS], lambda _, asked: content_key(asked) not in compared
    )
    if not (live and others):
        return bool(live)
    ours, theirs = (predictor.predict_as_served(model, others) for model in models)
    return fmean(one.answer == other.answer for one, other in zip(ours, theirs, strict=True)) >= MIN_UNCHANGED


def judge(
    model: ResolvedModel,
    records: SourcedRecords,
    policy: Policy,
    champion: Champion | None,
    predictor: Predictor,
    answered: list[Prediction] | None = None,
) -> Judgement:
    """Applies the policy to the model. `answered` are its predictions for the fair `records`, if made."""
    own_records = fair_records(records, model)
    fair = predictor.predict(model, own_records) if answered is None else answered
    predictions = truth.select_judged(fair)
    checks = predictor.checks(model, records)
    standalone = list(rules.standalone_rules(model.manifest, predictions, checks, policy))
    result = Judgement(model, predictions, checks, standalone)
    result.notes += _write_notes(model, fair, predictions)
    if takeover := model.manifest.takeover:
        result.champion = champion.uri if champion else None
        earlier = champion.model.manifest.takeover if champion and champion.model else None
        result.rules.append(judge_takeover(takeover, earlier))
        result.notes += [f"{each.id}: {takeover.describe(each)}" for each in takeover.questions]
        return result
    judge_questions(result, fair, policy.per_question)
    _judge_anchored(result, truth.only(records, bool(result.teachers)), policy, predictor)
    if champion is None:
        result.notes.append("No other version is live, so there is no comparison.")
        return result

    result.champion = champion.uri
    try:
        if champion.model is None:
            raise BranchwiseError(champion.fault)
        _judge_costs(result, champion.model, policy)
        result.notes += name_changes.describe_name_changes(champion.model, model)
        if advice := name_changes.advise_declaration(champion.model, model, records, predictor):
            result.notes.append(advice)
        logger.info("Comparing it with %s", champion.uri)
        taxonomy = menus.find_menus(champion.model, model)
        records, theirs = taxonomy.conform_all(records), taxonomy.conform_all(champion.records)
        keep_fair = partial(menus.fair_records_across, shared=taxonomy, models=(model, champion.model))
        # The champion's real labels may be enough, where the model's own are not.
        either = truth.select_judged_records(keep_fair([*records, *theirs]))
        are_taught = bool(truth.only(either, are_taught=True))
        records = truth.only(records, are_taught)
        # With the champion's, so that a task that only it trained on is compared too.
        both = pooled(records, truth.only(theirs, are_taught))
        shared = keep_fair(both)
        if not shared:
            raise BranchwiseError("There are no records that neither trained on. Give --data.")
        is_fair = menus.make_fairness_test_across(champion.model, taxonomy)
        is_shared = (
            is_fair(record, question) and bool(question.taught_by) == are_taught
            for _, record in own_records
            for question in [*record.questions.values()] * record.num_prefixes
        )
        model_answers = menus.conform_predictions(model, list(compress(fair, is_shared)), taxonomy)
        model_answers += menus.predict_across(predictor, model, keep_fair(both[len(records) :]), taxonomy)
        champion_answers = menus.predict_across(predictor, champion.model, shared, taxonomy)
    except BranchwiseError as error:
        result.rules.append(Rule("champion", False, f"It cannot be compared with {champion.uri}. {error}"))
        return result
    result.differences = rules.compare(
        (model_answers, model.manifest),
        (champion_answers, champion.model.manifest),
        policy.overall,
        policy.per_task,
    )
    for difference in result.differences:
        rule = difference.rule(policy)
        result.rules.append(rule)
        if rule.passed and difference.finding == "unsure":
            result.notes.append(f"{rule.name} passes unproven: {rule.detail}")
    lost = {record.task for _, record in both} - {record.task for _, record in shared}
    is_judged = policy.per_task.accuracy is not None or policy.per_task.nll is not None
    for task in sorted(lost):
        why = "One of the two trained on all its records, so it cannot be compared."
        own = [pair for pair in champion.records if pair[1].task == task]
        if is_judged and own and not _is_covered(own, shared, (model, champion.model), predictor):
            result.rules.append(Rule(f"per_task of {task!r}", False, f"{why} Give --data."))
        else:
            result.notes.append(f"The task {task!r} is left out. {why}")
    if left_out := len(both) - len(shared):
        result.notes.append(f"The comparison leaves out {left_out:,} records that one of the two trained on.")
    return result
