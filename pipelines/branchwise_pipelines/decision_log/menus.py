"""Outcomes that name an option as another version does, or one that the answering version lacked."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache

from branchwise.artifacts.ref import VersionRef, parse_ref
from branchwise.contract.hashing import content_hash
from branchwise.contract.requests import Choice
from branchwise.contract.taxonomy import Taxonomy
from branchwise.contract.trained import TrainedQuestion
from branchwise.rows.values import label_key
from branchwise_pipelines.decision_log.outcomes import (
    MIN_NEW_OPTION_REQUESTS,
    Case,
    MenuChange,
    NewOptions,
    OutcomeCounts,
    name_commonest,
)

ListDeclared = Callable[[str], Collection[str]]
"""Returns the labels that a recipe knows for a question's id."""

logger = logging.getLogger(__name__)


def _knows(known: TrainedQuestion | None, label: str) -> bool:
    return known is not None and known.rename([label])[0] in known.question.outcomes


def _find_latest_menus(
    counts: OutcomeCounts, labels: Mapping[str, Iterable[str]]
) -> dict[str, TrainedQuestion | None]:
    """Returns, by content hash, the champion's question, or the latest version's if the log has its names."""
    from branchwise.loading.taxonomy import fetch_taxonomies  # it is slow to import

    fetch = cache(fetch_taxonomies)
    found = {}
    ahead = []
    for key, (model, name, question) in counts.choices.items():
        if isinstance(ref := parse_ref(model), VersionRef):
            champion, latest = found[key] = [taxonomy.find(question, name) for taxonomy in fetch(ref.name)]
            names = [*question.outcomes, *labels.get(key, ())]
            if latest not in ahead and any(_knows(latest, n) and not _knows(champion, n) for n in names):
                ahead.append(latest)
    return {key: latest if latest in ahead else champion for key, (champion, latest) in found.items()}


def find_menu_changes(counts: OutcomeCounts, list_declared: ListDeclared | None = None) -> NewOptions:
    """Returns what each logged menu needs, so that it takes the labels that a first pass found off it."""
    labels: dict[str, Counter[str]] = defaultdict(Counter)
    for (key, label), count in sorted(counts.off_menu.items()):
        labels[key][label] = count
    menus = _find_latest_menus(counts, labels) if counts.choices else {}
    changes = {}
    undeclared: Counter[str] = Counter()
    for key in labels.keys() | menus.keys():
        known = menus.get(key)
        _, name, question = counts.choices.get(key, ("", "", None))
        offered = known.rename(question.outcomes) if known and question else []
        added: list[str] = []
        spellings: dict[str, Counter[str]] = defaultdict(Counter)
        for label, count in labels[key].items():
            if known and _knows(known, label):
                added += set(known.rename([label])).difference(offered, added)
            else:
                spellings[label_key(label)][label] = count
        declared = set(map(label_key, list_declared(name))) if spellings and list_declared else set()
        for folded, spelled in spellings.items():
            ((label, _),) = spelled.most_common(1)
            if folded in declared:
                added.append(label)
            elif spelled.total() >= MIN_NEW_OPTION_REQUESTS:
                added.append(label)
                undeclared[label] += spelled.total()
        changes[key] = MenuChange(added, known)
    if undeclared:
        logger.warning(
            "Warning: outcomes name options that their questions lacked, which are added: %s. If one is "
            "a new name for an old option, say so in the recipe's `label_map`.",
            name_commonest(undeclared),
        )
    return changes


def rename_case(case: Case, taxonomy: Taxonomy) -> Case:
    """Returns the case as if it had been decided on a later version's menus, with the same probabilities."""
    answers = dict(case.decision.answers)
    settled = dict(case.known)
    for name, known in case.known.items():
        answer = answers[name]
        if not (latest := taxonomy.find_changed(answer.question, name)):
            continue
        names = dict(zip(answer.question.outcomes, latest.rename(answer.question.outcomes), strict=True))
        acted_on = names.get(answer.acted_on or "")
        if known.was_right is False and list(names.values()).count(acted_on or "") > 1:
            del settled[name]  # another part of the merged option may have been right
            continue
        assert isinstance(latest.question, Choice)
        criteria = dict.fromkeys(names.values()) | latest.question.criteria
        chances = _add_up(answer.distribution, names)
        question = latest.question.model_copy(update={"criteria": criteria})
        changes = {
            "question": question,
            "content_hash": content_hash(question),
            "probabilities": [chances.get(option, 0.0) for option in criteria],
            "action": names.get(answer.action, answer.action),
            "acted_on": acted_on,
            "propensities": _add_up(answer.propensities, names),
        }
        answers[name] = answer.model_copy(update=changes)
        settled[name] = known._replace(label=names.get(known.label or ""))
    return Case(case.decision.model_copy(update={"answers": answers}), settled, case.disputed, case.number)


def _add_up(chances: Mapping[str, float], names: Mapping[str, str]) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    for name, chance in chances.items():
        totals[names.get(name, name)] += chance
    return dict(totals)
