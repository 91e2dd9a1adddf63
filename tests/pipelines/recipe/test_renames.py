"""Which of a recipe's `label_map` lines change a taxonomy, and what later recipes inherit."""

import json

import pytest

from branchwise import InputError
from branchwise.contract.taxonomy import Taxonomy
from branchwise_pipelines.ingest.preview import first_records
from branchwise_pipelines.recipe.renames import apply_renames, find_renames, unite_menus
from branchwise_pipelines.recipe.schema import Recipe
from menus import NEW, NEW_OPTIONS, OLD, OLD_OPTIONS, RENAMED, trained_choice


def recipe_with(*questions, **keys):
    sources = [
        {"files": "a.csv", "state": "text", "questions": {"kind": {"type": "choice", "label": "y", **asked}}}
        for asked in questions
    ]
    return Recipe(name="boxes", sources=sources or [{"files": "a.jsonl"}], **keys)


def renames(predecessor, *questions, **keys):
    return find_renames(recipe_with(*questions, **keys), Taxonomy(predecessor)).get("kind")


def test_a_label_map_counts_for_the_names_that_a_version_offered_and_not_for_codes():
    assert renames([OLD], {"label_map": {"1": "small", "Red": "round"}}) == {"red": "round"}
    assert renames([], {"label_map": RENAMED}) is None
    assert renames([trained_choice(["2", "3"])], {"label_map": {"1": "2", "2": "3"}}) is None
    assert renames([], label_map={"kind": RENAMED}) == RENAMED


@pytest.mark.parametrize("kept", [{}, RENAMED])
def test_a_name_that_is_renamed_again_takes_its_earlier_names_along(kept):
    recipe = recipe_with({"label_map": kept | {"round": "box"}}, {})
    found = find_renames(recipe, Taxonomy([NEW]))
    assert found == {"kind": RENAMED | {"red": "box", "round": "box"}}
    for source in apply_renames(recipe, found).sources:
        assert source.questions["kind"].label_map == found["kind"]


def test_an_inherited_rename_is_undone_by_listing_the_option_or_mapping_it_to_itself():
    assert renames([NEW], {}) == RENAMED
    assert renames([NEW], {"criteria": OLD_OPTIONS}) is None
    assert renames([NEW], {"label_map": {"blue": "blue"}}) == {"red": "round", "green": "square"}


def test_a_name_that_passes_from_one_option_to_another_is_refused():
    with pytest.raises(InputError, match="renames 'blue', and gives that name to 'red'"):
        renames([OLD], {"label_map": {"red": "blue", "blue": "round"}})


def test_old_and_new_menus_become_one_that_keeps_the_options_of_the_start():
    recipe = recipe_with(label_map={"kind": RENAMED})
    (known,) = unite_menus(recipe, [OLD, trained_choice(NEW_OPTIONS)]).questions
    assert known == NEW
    (known,) = unite_menus(recipe, [OLD], [NEW]).questions
    assert known == NEW
    (known,) = unite_menus(recipe_with(label_map={"kind": {"large": "large"}}), [OLD]).questions
    assert known.question.outcomes == [*OLD_OPTIONS, "large"]


def test_a_file_with_old_labels_is_read_by_the_recipes_own_label_map(tmp_path):
    (tmp_path / "a.csv").write_text("text,y\none,red\ntwo,Blue\nthree,large\n")
    recipe = recipe_with({"criteria": NEW_OPTIONS}, label_map={"kind": RENAMED}, data_root=tmp_path)
    labels = [json.loads(record)["questions"]["kind"]["label"] for record in first_records(recipe, 3)]
    assert labels == ["round", "square", "large"]
