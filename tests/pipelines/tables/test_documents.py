"""A folder for each class, with a text file for each row, is a data set."""

import pytest

from branchwise import InputError
from branchwise_pipelines.recipe.load import load_recipe
from branchwise_pipelines.tables.starter.recipe import starter_recipe
from branchwise_pipelines.tables.starter.unlabelled import Menu
from shown import make_records, shown, start_records, table, write_files

ROWS = [
    (f'Story {n}\n\nIt went well, "they" said, on day {n}.', ["business", "sport"][n % 2]) for n in range(12)
]
SOURCE = {"files": "d", "state": "text", "questions": {"label": {"type": "choice", "label": "label"}}}
STRAYS = {
    "README.md": "About",
    "notes.txt": "Collected in March",
    "index.csv": "file,size\na,1\n",
    "sport/.DS_Store": b"\0",
    "sport/Thumbs.db": b"\xff",
    "sport/photo.jpg": b"\xff",
    "sport/empty.txt": "",
    "unsup/1.txt": "Nobody sorted this one",
}


def folder(pattern, rows=ROWS):
    return {
        "d/" + pattern.format(n=n, label=label, split=["train", "test"][n > 7], part=n % 3): text
        for n, (text, label) in enumerate(rows)
    }


def pairs(records):
    return sorted((record.state, record.questions["label"].label) for record in records)


@pytest.mark.parametrize(
    "pattern",
    [
        "{label}/{n}.txt",
        "{label}/{n}",
        "{label}/{n}.MD",
        "{label}/year{part}/{n}.txt",
        "export/{label}/{n}.txt",
        "{split}/{label}/{n}.txt",
        "all/by-date-{split}/{label}/year{part}/{n}.txt",
    ],
)
def test_the_first_folder_that_divides_the_files_labels_them(tmp_path, pattern):
    assert pairs(start_records(tmp_path, folder(pattern), "d")) == sorted(ROWS)
    splits = load_recipe(tmp_path / "recipe.yaml").sources[0].files
    assert sorted(splits) == (["test", "train"] if "split" in pattern else ["train"])


def test_stray_files_are_left_out_and_named(tmp_path, caplog):
    files = folder("{label}/{n}.txt") | {f"d/{name}": content for name, content in STRAYS.items()}
    assert pairs(start_records(tmp_path, files, "d")) == sorted(ROWS)
    assert "notes.txt" in caplog.text and "index.csv" in caplog.text


@pytest.mark.parametrize("files", ["d", "d/*/*.txt", ["d/business", "d/sport"]])
def test_a_recipe_of_ones_own_reads_them(tmp_path, files):
    assert pairs(make_records(tmp_path, folder("{label}/{n}.txt"), SOURCE | {"files": files})) == sorted(ROWS)


@pytest.mark.parametrize(
    "text", ["Fine,thanks {}", "Hello,\nit is late, again {}\nBye, Kim", "From: a\n\nno {}"]
)
def test_short_texts_are_no_tables_and_classes_may_be_called_as_splits_are(tmp_path, text):
    rows = [(text.format(n), ["train", "valid"][n % 2]) for n in range(8)]
    assert pairs(start_records(tmp_path, folder("{label}/{n}.txt", rows), "d")) == sorted(rows)


def test_a_file_in_another_encoding_is_one_bad_row(tmp_path):
    files = folder("{label}/{n}.txt") | {"d/sport/x.txt": "£5".encode("cp1252")}
    with pytest.raises(InputError, match=r"x\.txt is not utf-8"):
        make_records(tmp_path, files, SOURCE)
    assert pairs(make_records(tmp_path, files, SOURCE, tolerated_rejects=0.1)) == sorted(ROWS)


def test_a_teacher_gets_the_files_that_no_folder_labels(tmp_path):
    write_files(tmp_path, folder("{n}.txt"))
    recipe = starter_recipe(str(tmp_path / "d"), menu=Menu({"a": None, "b": None}))
    (tmp_path / "recipe.yaml").write_text(recipe)
    assert {record.state for record in shown(load_recipe(tmp_path / "recipe.yaml"))} == set(dict(ROWS))


LINES = [(f"box {n}, which is late", "ab"[n % 2]) for n in range(8)]


@pytest.mark.parametrize(
    ("write", "layout"),
    [
        (lambda rows: table([("text", "label"), *rows], "\t"), {}),
        (lambda rows: table([("text", "label"), *rows]).encode("utf-16"), {}),
        (lambda rows: table(rows, ":"), {"columns": ["text", "label"], "separator": ":"}),
        (lambda rows: "".join(f"__label__{label} {text}\n" for text, label in rows), {"format": "fasttext"}),
    ],
)
def test_folders_of_tables_named_txt_stay_tables(tmp_path, write, layout):
    files = {"d/2024/a.txt": write(LINES[:4]), "d/2025/a.txt": write(LINES[4:])}
    assert pairs(make_records(tmp_path, files, SOURCE | layout)) == LINES
    if "columns" not in layout:
        assert pairs(start_records(tmp_path, files, "d")) == LINES


def test_notes_beside_a_table_are_not_the_data(tmp_path):
    files = folder("{label}/{n}.md") | {"d/t.csv": table([("text", "label"), *LINES])}
    assert pairs(make_records(tmp_path, files, SOURCE)) == LINES


@pytest.mark.parametrize(
    "text",
    [
        "Customer:\tbox {}\nAgent:\tsorry",
        "Hello\nbox {}",
        "Hello, team\nbox {}\nThanks, Bo",
        "你好,订单{}\n请处理,谢谢",
    ],
)
def test_folders_of_many_short_files_outweigh_a_likeness_to_tables(tmp_path, text):
    rows = [(text.format(n), label) for n, (_, label) in enumerate(ROWS)]
    assert pairs(start_records(tmp_path, folder("{label}/{n}.", rows), "d")) == sorted(rows)


def test_many_tables_with_one_header_stay_tables_in_any_folders(tmp_path):
    files = {
        f"d/{2024 + n % 2}/{n}.txt": table([("text", "label"), row], "\t") for n, row in enumerate(LINES)
    }
    assert pairs(make_records(tmp_path, files, SOURCE)) == LINES
