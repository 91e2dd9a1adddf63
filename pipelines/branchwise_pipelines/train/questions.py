"""The questions and costs of a new checkpoint: those of its records, and those that it inherits."""

import json
import logging
import math
from collections.abc import Sequence
from pathlib import Path

from branchwise.contract.content import as_text
from branchwise.contract.costs import ActionPolicy, content_key
from branchwise.contract.trained import TrainedQuestion, nearest, questions_in
from branchwise.datasets import read_split
from branchwise.locate import Located
from branchwise_pipelines.recipe import Recipe
from branchwise_pipelines.train.augment import rewordings_of

MOST_RECORDS = 200_000

logger = logging.getLogger(__name__)


def questions_of(recipe: Recipe, dataset: Path) -> list[TrainedQuestion]:
    texts = read_split(dataset / "train")["record"]
    rows = range(0, len(texts), math.ceil(len(texts) / MOST_RECORDS))
    questions = questions_in(json.loads(texts[row].as_py()) for row in rows)
    rewordings = rewordings_of(recipe)
    for trained in questions:
        trained.rewordings = list(rewordings.get(as_text(trained.question.instructions), ()))
    return questions


def with_inherited(questions: Sequence[TrainedQuestion], parent: Located) -> list[TrainedQuestion]:
    """A question has one layout, so its earlier menus take that of its latest."""
    spec = parent.manifest.spec
    latest = [trained.model_copy() for trained in questions]
    for trained in latest:
        match = nearest(spec.questions or (), trained.question)
        trained.schema_first = bool(match and not trained.varies and spec.is_schema_first(trained.question))
    child, inherited = spec.model_copy(update={"questions": latest}), []
    for earlier in spec.questions or ():
        match = nearest(latest, earlier.question)
        if not (match and match.is_same_question and match.trained.varies == earlier.varies):
            inherited.append(earlier)
        elif content_key(match.trained.question) != content_key(earlier.question):
            layout = child.is_schema_first(earlier.question)
            inherited.append(earlier.model_copy(update={"superseded": True, "schema_first": layout}))
    return latest + inherited


def inherited_costs(
    recipe: Recipe, questions: Sequence[TrainedQuestion], parent: Located
) -> list[ActionPolicy]:
    """The parent's, and copies of them for the questions that this recipe has changed under the same id."""
    policies = {content_key(policy.question): policy for policy in parent.manifest.policies}
    for trained in questions:
        if trained.varies or content_key(trained.question) in policies:
            continue
        alike = parent.questions.policies_like(trained.question)
        namesakes = [policy for policy in parent.manifest.policies if policy.name == trained.id]
        carried = (policy.carried_to(trained.question) for policy in [*alike, *reversed(namesakes)])
        if policy := next(filter(None, carried), None):
            policies[content_key(trained.question)] = policy
            if trained.id not in recipe.costs:
                logger.info("%r has changed, and keeps the costs that it has in %s.", trained.id, parent.uri)
        elif (alike or namesakes) and trained.id not in recipe.costs:
            logger.warning(
                "Warning: the costs of %r in %s do not cover its new menu. Give new ones under `costs`.",
                trained.id,
                parent.uri,
            )
    return list(policies.values())
