"""Saying which answers' names change when one version takes another's place."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from branchwise.contract.records import LabelledChoice, SourcedRecords
from branchwise.contract.requests import Choice
from branchwise.contract.trained import TrainedQuestion, get_menu, rename_options
from branchwise.loading.resolve import ResolvedModel

if TYPE_CHECKING:  # a rollback must not wait for torch
    from branchwise.lifecycle.predictor import Predictor

MAX_RECORDS_TO_GUESS = 500
UNDECLARED = (
    "The menu has changed, and no `label_map` says how, so neither version understands the other's names."
)


def _pair_questions(
    before: ResolvedModel, after: ResolvedModel
) -> Iterator[tuple[TrainedQuestion, TrainedQuestion]]:
    """Yields each fixed question of one with the other's of that id, or else of that wording."""
    old, new = (
        [known for known in model.manifest.spec.questions or () if not (known.varies or known.superseded)]
        for model in (before, after)
    )
    ids = {known.id for known in old}
    for known in old:
        menu = set(get_menu(known.question))
        alike = [
            other
            for other in new
            if other.question.type == known.question.type
            and (other.id == known.id or (other.id not in ids and other.is_worded_like(known.question)))
        ]
        if alike:
            yield (
                known,
                max(alike, key=lambda one: (one.id == known.id, len(menu & set(get_menu(one.question))))),
            )


def _link_names(old: TrainedQuestion, new: TrainedQuestion) -> dict[str, list[str]]:
    """Returns what each name becomes, by either version's declaration. One that goes has an empty list."""
    menu, new_menu = get_menu(old.question), get_menu(new.question)
    forward = dict(zip(menu, rename_options(menu, new.renamed, new_menu), strict=True))
    backward = dict(zip(new_menu, rename_options(new_menu, old.renamed, menu), strict=True))
    return {
        name: [other for other in new_menu if forward[name] == other or backward[other] == name]
        for name in menu
    }


def _listed(names: Sequence[str], word: str = "and") -> str:
    *others, last = map(repr, names)
    return f"{', '.join(others)} {word} {last}" if others else last


def describe_name_changes(before: ResolvedModel, after: ResolvedModel) -> list[str]:
    """Returns a sentence for each question whose callers will get other names from `after`."""
    sentences = []
    for old, new in _pair_questions(before, after):
        links = _link_names(old, new)
        sources = defaultdict(list)
        for name, targets in links.items():
            if targets != [name]:
                sources[tuple(targets)].append(name)
        gone = sources.pop((), [])
        reached = {target for targets in links.values() for target in targets}
        added = [name for name in get_menu(new.question) if name not in reached]
        parts = [
            f"{_listed(names)} become{'s' * (len(names) == 1)} {_listed(targets, 'or')}"
            for targets, names in sources.items()
        ]
        for names, state in ((gone, "gone"), (added, "new")):
            if names:
                parts.append(f"{_listed(names)} {'is' if len(names) == 1 else 'are'} {state}")
        if parts:
            sentences.append(f"The answers to {new.id!r} change: {'; '.join(parts)}.")
    return sentences


def find_undeclared(
    champion: ResolvedModel, model: ResolvedModel
) -> list[tuple[TrainedQuestion, TrainedQuestion, list[str]]]:
    """Returns each Choice of the champion's, the model's, and the options that go with no declaration."""
    return [
        (old, new, gone)
        for old, new in _pair_questions(champion, model)
        if isinstance(old.question, Choice)
        and (gone := [name for name, targets in _link_names(old, new).items() if not targets])
    ]


def advise_declaration(
    champion: ResolvedModel, model: ResolvedModel, records: SourcedRecords, predictor: "Predictor"
) -> str | None:
    """Returns the lines that the recipe lacks. Each name goes to the label of the rows that it is given."""
    lines = []
    for old, new, gone in find_undeclared(champion, model):
        asked = {new.id: LabelledChoice(**dict(old.question), label=gone[0])}
        labelled = [(place, record) for place, record in records if new.id in record.questions]
        labelled = labelled[:MAX_RECORDS_TO_GUESS]
        plain = {"questions": asked, "conversation": False}
        answers = predictor.predict_alone(champion, [(p, r.model_copy(update=plain)) for p, r in labelled])
        votes: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        for (_, record), answer in zip(labelled, answers, strict=True):
            question = record.questions[new.id]
            chances = answer.log_probabilities(champion.manifest.temperatures)
            for name, log_p in zip(old.question.outcomes, chances, strict=True):
                votes[name][question.outcomes[question.gold()]] += math.exp(log_p)
        lines.append(f"    {_quote(new.id)}:")
        for name in gone:
            guess = max(new.question.outcomes, key=votes[name].__getitem__)
            lines.append(f"      {_quote(name)}: {_quote(guess)}")
    if not lines:
        return None
    advice = (
        f"{UNDECLARED} If options were renamed or merged, add these lines to the recipe, check the new "
        "names, which are guesses, and run it again:"
    )
    return "\n".join([advice, "  label_map:", *lines])


def _quote(name: str) -> str:
    return json.dumps(name, ensure_ascii=not name.isprintable())
