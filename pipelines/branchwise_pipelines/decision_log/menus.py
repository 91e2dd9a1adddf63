"""Outcomes that name an option as another version does, or one that the answering version lacked."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache

from branchwise.artifacts.ref import VersionRef, parse_ref
from branchwise.contract.trained import TrainedQuestion
from branchwise.rows.values import label_key
from branchwise_pipelines.decision_log.outcomes import (
    MIN_NEW_OPTION_REQUESTS,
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
        added = []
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
