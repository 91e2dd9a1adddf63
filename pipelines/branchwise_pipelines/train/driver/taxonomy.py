"""What a run does about renamed and merged options, before it trains."""

import logging
from collections.abc import Sequence

from pydantic import ValidationError

from branchwise.contract.hashing import content_key
from branchwise.contract.taxonomy import Taxonomy
from branchwise.contract.trained import TrainedQuestion
from branchwise.errors import InputError, suggest
from branchwise.loading.resolve import ResolvedModel
from branchwise.loading.taxonomy import fetch_taxonomies
from branchwise_pipelines.recipe.renames import apply_renames, find_renames, unite_menus
from branchwise_pipelines.recipe.schema import Recipe

logger = logging.getLogger(__name__)


class TaxonomyChange:
    """A recipe's renames, after those of its start or, if it has none, of the champion."""

    def __init__(self, recipe: Recipe, parent: ResolvedModel | None) -> None:
        champion, self._latest = fetch_taxonomies(recipe.name)
        self._start = parent.questions.taxonomy if parent else Taxonomy()
        self._predecessor = self._start if parent else champion
        self._inherited = {known.id: known.renamed for known in self._predecessor.changed}
        self._declared = set(recipe.label_map)
        renames = find_renames(recipe, self._predecessor, [champion, self._latest])
        self.recipe = apply_renames(recipe, renames)
        """The recipe to ingest."""

    def settle(self, forms: Sequence[TrainedQuestion]) -> Taxonomy:
        """Returns the new version's menus. `forms` are the questions that its data asks."""
        choices = Taxonomy(forms).questions
        ids = [known.id for known in choices]
        if unknown := self._declared.difference(ids):
            name = min(unknown)
            raise InputError(f"label_map: no Choice with a fixed menu is {name!r}. {suggest(name, ids)}")
        renames = self.recipe.label_map
        for known in self._latest.changed:
            is_unsaid = renames.get(known.id, {}) == self._inherited.get(known.id, {})
            own = (form for form in choices if form.id == known.id)
            if is_unsaid and any(self._has_only_later_names(form, known) for form in own):
                renames[known.id] = known.renamed
        taxonomy = unite_menus(self.recipe, forms, self._start.questions)
        if unchanged := self._declared.difference(known.id for known in taxonomy.changed):
            raise InputError(f"label_map.{min(unchanged)}: the question has none of these names, old or new.")
        for known in taxonomy.changed:
            if pairs := [f"{old!r} as {new!r}" for old, new in known.renamed.items() if old != new]:
                logger.info("In %r, it reads %s.", known.id, ", ".join(pairs))
        return taxonomy

    def _has_only_later_names(self, form: TrainedQuestion, latest: TrainedQuestion) -> bool:
        """Whether the data already has the names of a version that was never promoted, or was rolled back."""
        earlier = [known for known in self._predecessor.questions if known.id == latest.id]
        later = set(latest.question.outcomes).difference(*(known.question.outcomes for known in earlier))
        menu = form.question.outcomes
        return latest.rename(menu) == menu and not later.isdisjoint(menu)


def rename_policies(parent: ResolvedModel, taxonomy: Taxonomy) -> ResolvedModel:
    """Returns it with its costs and promises over the changed menus, or as much of each as they cover."""
    renamed = {}
    for policy in parent.manifest.policies:
        if known := taxonomy.find_changed(policy.question, policy.name):
            try:
                policy = policy.rename(known.rename(policy.question.outcomes))
            except ValidationError:  # its only two actions have become one
                logger.warning("Warning: the costs of %r do not fit its new menu. Give new ones.", known.id)
                continue
            policy = policy.carry_over(known.question) or policy
        renamed[content_key(policy.question)] = policy
    return parent.with_manifest(policies=list(renamed.values())) if taxonomy else parent


def note_renames(questions: list[TrainedQuestion], taxonomy: Taxonomy) -> list[TrainedQuestion]:
    for trained in questions:
        known = None if trained.varies else taxonomy.find_changed(trained.question, trained.id)
        if known and known.question.outcomes == trained.question.outcomes:
            trained.renamed = dict(known.renamed)
    return questions
