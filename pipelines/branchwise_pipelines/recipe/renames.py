"""Which options a recipe renames or merges: by its own `label_map`, and by those of earlier versions."""

from collections.abc import Mapping, Sequence

from branchwise.contract.requests import Choice
from branchwise.contract.taxonomy import Taxonomy
from branchwise.contract.trained import TrainedQuestion, pair_options, rename_options
from branchwise.errors import InputError
from branchwise.rows.question import QuestionMapping
from branchwise.rows.values import label_key
from branchwise_pipelines.recipe.schema import Recipe

Renames = Mapping[str, Mapping[str, str]]
"""By question id, each earlier name's latest."""


def list_choices(recipe: Recipe, question_id: str) -> list[QuestionMapping]:
    """Returns that Choice in each source that asks it with one menu for all rows."""
    found = (source.questions.get(question_id) for source in recipe.sources)
    return [asked for asked in found if asked and asked.type == "choice" and not asked.varies_by_row]


def find_renames(recipe: Recipe, predecessor: Taxonomy, others: Sequence[Taxonomy] = ()) -> Renames:
    """Returns the recipe's renames, after those that it inherits from `predecessor`.

    A question's `label_map` also decodes labels, so it counts only for names that some version offered.
    """
    earlier = [known for taxonomy in (predecessor, *others) for known in taxonomy.questions]
    inherited = {known.id: known.renamed for known in predecessor.changed}
    renames = {}
    for name in dict.fromkeys([*recipe.label_map, *(known.id for known in earlier)]):
        choices = list_choices(recipe, name)
        menus = [known.question.outcomes for known in earlier if known.id == name]
        before = {old: new for old, new in inherited.get(name, {}).items() if old != new}
        retired = [old for known in earlier if known.id == name for old in known.renamed]
        offered = list(dict.fromkeys([*(option for menu in menus for option in menu), *retired]))
        written = {old: new for asked in choices for old, new in (asked.label_map or {}).items()}
        pairs = pair_options(offered, list(written))
        own = {offered[pairs[index]]: new for index, new in enumerate(written.values()) if index in pairs}
        own = {old: new for old, new in own.items() if old != new or old in before}
        own |= recipe.label_map.get(name, {})
        # A line that is still there from the last change follows this one too.
        own = {old: new for old, new in own.items() if before.get(old) != new}
        for old, new in list(own.items()):
            givers = [key for key, to in (written | own).items() if to == old and before.get(key) != to]
            if old != new and givers:
                if name in recipe.label_map or not any(new in menu for menu in menus):
                    raise InputError(
                        f"label_map of {name!r} renames {old!r}, and gives that name to {givers[0]!r}, so "
                        "callers and labels could mean either. Map each earlier name straight to its latest, "
                        "and choose names that no other option has had."
                    )
                del own[old]  # the same codes as ever, some of which look like options
        composed = {old: own.get(new, new) for old, new in before.items()} | own
        for old in before:
            is_listed = choices and all(old in (asked.criteria or ()) for asked in choices)
            if own.get(old) == old or (is_listed and old not in own):
                del composed[old]
        if composed:
            renames[name] = composed
    return renames


def apply_renames(recipe: Recipe, renames: Renames) -> Recipe:
    """Returns a copy of the recipe in which every source reads earlier names as their latest."""
    recipe = recipe.model_copy(deep=True)
    for name, renamed in renames.items():
        for asked in list_choices(recipe, name):
            _extend_label_map(asked, renamed)
    recipe.label_map = {name: dict(renamed) for name, renamed in renames.items()}
    return recipe


def apply_taxonomy(recipe: Recipe, taxonomy: Taxonomy) -> Recipe:
    """Returns a copy of the recipe that asks a version's changed menus, and reads labels of any age."""
    recipe = recipe.model_copy(deep=True)
    for known in taxonomy.changed:
        assert isinstance(known.question, Choice)
        for asked in list_choices(recipe, known.id):
            by_position = asked.positions_from is not None or isinstance(asked.votes, list) or asked.bins
            if not by_position and asked.criteria and taxonomy.find(asked.question(), known.id) is known:
                asked.instructions = known.question.instructions
                asked.criteria = dict(known.question.criteria)
                _extend_label_map(asked, known.renamed)
    return recipe


def _extend_label_map(asked: QuestionMapping, renamed: Mapping[str, str]) -> None:
    """A source that lists an earlier menu keeps it, and its records are renamed once they are read."""
    menu = asked.criteria
    usable = {
        old: new
        for old, new in renamed.items()
        if old != new and (menu is None or (new in menu and old not in menu))
    }
    own = {old: usable.get(new, new) for old, new in (asked.label_map or {}).items()}
    taken = set(map(label_key, own))
    asked.label_map = own | {old: new for old, new in usable.items() if label_key(old) not in taken} or None


def unite_menus(
    recipe: Recipe, forms: Sequence[TrainedQuestion], predecessor: Sequence[TrainedQuestion] = ()
) -> Taxonomy:
    """Returns the taxonomy in which each changed Choice has one menu, with the options of all its `forms`.

    `recipe` comes from `apply_renames`. Where only records ask a Choice, it keeps `predecessor`'s options.
    """
    questions = Taxonomy(forms).questions
    for name, renamed in recipe.label_map.items():
        inherited = [known for known in Taxonomy(predecessor).questions if known.id == name]
        own = [known for known in questions if known.id == name]
        candidates = own if list_choices(recipe, name) else own + inherited
        criteria: dict[str, object] = {}
        united: list[TrainedQuestion] = []
        # The latest menu comes first, and gives the order, the wording and the descriptions.
        for known in sorted(candidates, key=lambda known: _rank_menu(known.question.outcomes, renamed)):
            assert isinstance(known.question, Choice)
            names = rename_options(known.question.outcomes, renamed, list(dict.fromkeys(renamed.values())))
            if not united or criteria.keys() & set(names):
                united.append(known)
                for new, (old, description) in zip(names, known.question.criteria.items(), strict=True):
                    criteria.setdefault(new, description if names.count(new) == 1 or old == new else None)
        if not united:
            continue
        declared = [new for old, new in renamed.items() if old == new and new not in criteria]
        criteria |= dict.fromkeys(declared)
        question = united[0].question.model_copy(update={"criteria": criteria})
        kept = {old: new for old, new in renamed.items() if new in criteria}
        latest = united[0].model_copy(update={"question": question, "renamed": kept})
        questions = [latest, *(known for known in questions if known not in united)]
    return Taxonomy(questions)


def _rank_menu(menu: Sequence[str], renamed: Mapping[str, str]) -> tuple[int, int]:
    retired = sum(renamed.get(option, option) != option for option in menu)
    return retired, -len(set(menu) & set(renamed.values()))
