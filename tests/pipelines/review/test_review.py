"""`branchwise review`, and its sheets on their way back from a spreadsheet."""

import csv
import json
import random

import click
import numpy as np
import openpyxl
import pytest

from branchwise import InputError
from branchwise.formats.dataset import SPLITS
from branchwise_pipelines.ingest.preview import kept_entries
from branchwise_pipelines.ingest.reviews import KEY, check_all_found, read_reviews
from branchwise_pipelines.recipe.load import load_recipe
from branchwise_pipelines.review.picking import most_instructive
from calling import command
from toy_task import COLOURS, boxes, write_pile

BOXES = boxes(300)
HOSTILE = {
    "=cmd|' /c calc'!A0": "red",
    "+1 red": "red",
    "@SUM(A1)": "blue",
    'caf\xe9\x0b; red,\n"box"': "red",
}


@pytest.fixture
def review(backbone_of, tmp_path, capsys):
    encoder = backbone_of("bert")
    capsys.readouterr()  # saving the first backbone prints a line

    def review(rows, out, *options, **keys):
        recipe = write_pile(tmp_path, encoder, rows, **keys)
        arguments = [f"base:{encoder}", tmp_path / "pile.csv", "--recipe", recipe, "--out", tmp_path / out]
        return command(capsys, "review", *arguments, *options)

    return review


def unlabelled(texts):
    return [(text, "") for text in texts]


def read(path):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def save(path, rows, encoding="utf-8-sig", delimiter=",", above=""):
    with path.open("w", newline="", encoding=encoding) as file:
        file.write(above)
        writer = csv.DictWriter(file, rows[0], delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)


def filled(path):
    return [row | {"colour": (BOXES | HOSTILE)[row["text"].removeprefix("'")]} for row in read(path)]


def read_kept_labels(folder, *sheets):
    """Returns each state that the recipe then keeps, with its label and its split."""
    recipe = load_recipe(folder / "pile.yaml", [f"reviewed={json.dumps(sheets, default=str)}"])
    records = ((json.loads(entry["record"]), SPLITS[entry["split"]]) for entry in kept_entries(recipe))
    return {record["state"]: (record["questions"]["colour"]["label"], split) for record, split in records}


def test_picked_rows_train_random_ones_are_held_out_and_none_is_listed_again(review, tmp_path):
    result = review(unlabelled([*BOXES, *BOXES]), "1.csv", "--rows", 20, "--random", 0.5)
    assert (result["unlabelled"], result["random"], result["check"]) == (300, 10, 0) and result["teach"]
    rows = filled(tmp_path / "1.csv")
    save(tmp_path / "1.csv", rows)
    labels = read_kept_labels(tmp_path, tmp_path / "1.csv")
    assert len(labels) == len(rows)
    for row in rows:
        is_random = row[KEY].startswith("random")
        assert labels[row["text"]][0] == BOXES[row["text"]]
        assert (labels[row["text"]][1] != "train", not row["colour suggested"]) == (is_random, is_random)

    review(unlabelled(BOXES), "2.csv", "--rows", 300, "--random", 1, reviewed="1.csv")
    assert {row["text"] for row in read(tmp_path / "2.csv")} == BOXES.keys() - labels.keys()


def test_the_random_rows_do_not_depend_on_the_model(review, tmp_path, backbone, backbone_of, capsys):
    review(unlabelled(BOXES), "1.csv", "--rows", 40)
    arguments = [tmp_path / "pile.csv", "--recipe", tmp_path / "pile.yaml", "--encoder", backbone_of("bert")]
    command(capsys, "review", f"base:{backbone}", *arguments, "--rows", 40, "--out", tmp_path / "2.csv")
    first, second = (
        [row for row in read(tmp_path / name) if "random" in row[KEY]] for name in ("1.csv", "2.csv")
    )
    assert first == second and len(first) == 10


@pytest.mark.parametrize(
    "how", [{}, {"delimiter": ";"}, {"encoding": "utf-16", "delimiter": "\t"}, {"above": "Round one\r\n\r\n"}]
)
def test_a_csv_holds_no_formula_and_comes_back_however_it_is_saved(review, tmp_path, how):
    review(unlabelled(HOSTILE), "sheet.csv", "--random", 1)
    assert not [
        cell for row in read(tmp_path / "sheet.csv") for cell in row.values() if cell[:1] in tuple("=+@")
    ]
    # Sorted, retyped, with a mangled text and with a column of notes.
    rows = [
        row | {"colour": f" {row['colour'].upper()}", "text": "?", "notes": "hm"}
        for row in filled(tmp_path / "sheet.csv")
    ]
    save(
        tmp_path / "sheet.csv",
        [{name.title(): cell for name, cell in row.items()} for row in rows[::-1]],
        **how,
    )
    assert {
        state: label for state, (label, _) in read_kept_labels(tmp_path, tmp_path / "sheet.csv").items()
    } == HOSTILE


def test_a_workbook_holds_only_text_offers_the_answers_and_comes_back(review, tmp_path):
    review(unlabelled(HOSTILE), "sheet.xlsx", "--random", 1)
    workbook = openpyxl.load_workbook(tmp_path / "sheet.xlsx")
    sheet = workbook["review"]
    assert "f" not in {cell.data_type for row in sheet for cell in row}
    assert [cell.value for (cell,) in workbook["answers"]] == COLOURS and sheet.data_validations.count == 1
    for text, answer, *_ in list(sheet)[1:]:
        answer.value = HOSTILE.get(text.value, "red")
    workbook.save(tmp_path / "sheet.xlsx")
    assert {
        state: label for state, (label, _) in read_kept_labels(tmp_path, tmp_path / "sheet.xlsx").items()
    } == HOSTILE


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"colour": "gren"}, r"sheet.csv, line 2: 'gren' is not an answer to 'colour'. Did you mean 'green'"),
        ({"colour": "red", KEY: ""}, "line 2: its 'review key' is missing or changed"),
        (
            {"colour probability": "1"},
            "has no answers. Write each in the column that is named as its question",
        ),
    ],
)
def test_a_slip_in_a_sheet_is_named(review, tmp_path, change, message):
    review(unlabelled(list(BOXES)[:5]), "sheet.csv", "--random", 1)
    first, *rest = read(tmp_path / "sheet.csv")
    save(tmp_path / "sheet.csv", [first | change, *rest])
    with pytest.raises(InputError, match=message):
        read_kept_labels(tmp_path, tmp_path / "sheet.csv")


def test_no_answer_is_lost_in_silence_and_no_sheet_is_overwritten(review, tmp_path):
    review(unlabelled(list(BOXES)[:5]), "sheet.csv", "--random", 1)
    save(tmp_path / "sheet.csv", filled(tmp_path / "sheet.csv"))
    reviews = read_reviews(load_recipe(tmp_path / "pile.yaml", [f"reviewed={tmp_path / 'sheet.csv'}"]))
    with pytest.raises(InputError, match=r"1 of the 5 reviewed rows match no state.*sheet.csv, line 2"):
        check_all_found(reviews, set(list(reviews)[1:]), 0.01)
    with pytest.raises(click.BadParameter, match="may hold someone's answers"):
        review(unlabelled(BOXES), "sheet.csv")


def test_wrong_labels_come_first_and_a_correction_replaces_them_in_their_own_split(review, tmp_path):
    wrong = {
        text: COLOURS[COLOURS.index(BOXES[text]) - 1] for text in random.Random(0).sample(list(BOXES), 9)
    }
    result = review((BOXES | wrong).items(), "sheet.csv", "--rows", 15)
    assert (result["unlabelled"], result["labelled"], result["teach"]) == (0, 300, 0)
    rows = filled(tmp_path / "sheet.csv")
    found = [row for row in rows if row["text"] in wrong]
    assert len(found) >= 7 and all(row["colour now"] == wrong[row["text"]] for row in found)
    before = read_kept_labels(tmp_path)
    save(tmp_path / "sheet.csv", rows)
    mended = {row["text"]: (BOXES[row["text"]], before[row["text"]][1]) for row in found}
    assert read_kept_labels(tmp_path, tmp_path / "sheet.csv") == before | mended


@pytest.mark.parametrize("seed", range(3))
def test_picks_are_unsure_and_none_is_nearly_another_or_a_known_state(seed):
    rng = np.random.default_rng(seed)
    vectors = np.repeat(rng.standard_normal((200, 32)), 3, axis=0) + 0.01 * rng.standard_normal((600, 32))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    margins = np.repeat(rng.random(200), 3)
    known = vectors[np.argsort(margins)[:30]]
    picked = most_instructive(vectors, margins, known, 10, True, seed)
    assert len({row // 3 for row in picked}) == 10
    assert (vectors[picked] @ known.T).max() < 0.9 and margins[picked].max() < 0.5
