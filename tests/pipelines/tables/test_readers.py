"""Files as people save them give the clean file's records, or a message that names the cause."""

import gzip
import io
import json
from datetime import datetime

import openpyxl
import pyarrow.parquet
import pytest

from branchwise import InputError
from branchwise.rows.row import Wanted
from branchwise.rows.source import Layout
from branchwise_pipelines.tables.files import list_files
from branchwise_pipelines.tables.inputs import Input
from branchwise_pipelines.tables.starter.recipe import starter_recipe
from shown import make_records, parquet, table, workbook

QUESTIONS = {
    "team": {"type": "choice", "label": "team"},
    "rush": {"type": "score", "label": "rush", "criteria": ["low", "high"]},
    "lost": {"type": "noul", "label": "lost", "instructions": "Lost?"},
}
CLEAN = 'text,team,rush,lost\n"Où, is\n""it""?",NA,low,true\nplain,01,high,false\nmore,NA,high,true\n'
EXPECTED = [('Où, is\n"it"?', "NA", 0, True), ("plain", "01", 1, False), ("more", "NA", 1, True)]
HEADER = "text,team,rush,lost\n"


@pytest.fixture
def read(tmp_path):
    def read(content, name="data.csv", questions=QUESTIONS, **settings):
        source = {"state": "text", "questions": questions, **settings}
        records = make_records(tmp_path, {name: content}, source)
        return [(r.state, *(q.label for q in r.questions.values())) for r in records]

    return read


def join_cells(separator):
    return CLEAN.replace(",", separator).replace(f"Où{separator}", "Où,")


VARIANTS = {
    "clean": CLEAN,
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "carriage returns": CLEAN.replace("\n", "\r"),
    "semicolons": join_cells(";"),
    "tabs": join_cells("\t"),
    "spaces after commas": join_cells(", "),
    "header case and spaces": CLEAN.replace("text,team", " Text ,TEAM"),
    "title above": "Ticket export, by team\n\n" + CLEAN,
    "empty rows": CLEAN.replace("plain", "\n,,,\nplain") + "\n\n",
    "trailing separators": CLEAN.replace("e\n", "e,,\n"),
    "look-alike labels": CLEAN.replace("more,NA", "more,\uff2e\uff21.").replace("low", "low."),
    "repeated header": CLEAN.replace("more", HEADER + "more"),
    "joined exports": "\ufeff" + CLEAN.replace("more", '\ufeff"text",team,rush,lost\nmore'),
    "invisible characters": CLEAN.replace("more,NA", "more,\u200eN\u00adA\u200b").replace(
        "team", "team\u200b"
    ),
    "a joined export in another order": CLEAN.replace(
        "more,NA,high,true", "lost,text,team,rush\ntrue,more,NA,high"
    ),
    "totals": CLEAN + "Total,3,,2\n",
    "totals of joined exports": CLEAN.replace("more", f"Subtotal:,2,,1\n{HEADER}more") + "\nGrand Total,,,\n",
    "a header of two rows": "Ticket,Answers,,\n" + CLEAN,
    "label spellings": CLEAN.replace("low,true", "Low,Yes")
    .replace("high,false", "1.0,0")
    .replace("more,NA", "more,na "),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_saved_variants_read_as_the_clean_file(read, variant):
    assert read(VARIANTS[variant]) == EXPECTED


def test_json_lines_read_as_the_table_does_and_keep_a_states_shape(read):
    rows = [dict(zip(["Text", "team", "rush", "lost"], row, strict=True)) for row in EXPECTED]
    assert read("\n\n".join(map(json.dumps, rows)), "data.JSONL") == EXPECTED
    state = {"when": "2024-01-01", "turns": ["a", None]}
    assert read("\n".join(json.dumps(row | {"Text": state}) for row in rows), "data.jsonl")[0][0] == state
    with pytest.raises(InputError, match="line 1: column 'text' is empty"):
        read("\n".join(json.dumps(row | {"Text": " "}) for row in rows), "data.jsonl")


ROWS = [dict(zip(["text", "team", "rush", "lost"], row, strict=True)) for row in EXPECTED]
CELLS = [list(ROWS[0]), *map(list, EXPECTED)]


FORMATS = {
    "array.json": (json.dumps(ROWS, indent=1), {}),
    "windows.json": ("\ufeff" + json.dumps(ROWS, ensure_ascii=False), {}),
    "utf16.json": (json.dumps(ROWS, ensure_ascii=False).encode("utf-16"), {"encoding": "utf-16"}),
    "unicode text.txt": (join_cells("\t").encode("utf-16"), {}),
    "big-endian.csv": (f"\ufeff{CLEAN}".encode("utf-16-be"), {}),
    "utf32.csv": (CLEAN.encode("utf-32"), {}),
    "marked.csv": ("\ufeff" + CLEAN, {"encoding": "cp1252"}),
    "joined.jsonl": ("".join(f"\ufeff{json.dumps(row)}\n" for row in ROWS), {}),
    "arrays.json": (json.dumps(CELLS[1:]), {"columns": CELLS[0]}),
    "headed-arrays.jsonl": ("\n".join(map(json.dumps, CELLS)), {"header_line": 1}),
    "splits.json": (json.dumps({"a": ROWS[:2], "b": ROWS[2:]}), {"rows_at": {"train": "a", "test": "b"}}),
    "lines.json": ("\n".join(map(json.dumps, ROWS)), {}),
    "indented-objects.json": ("\n".join(json.dumps(row, indent=1) for row in ROWS), {}),
    "wrapped.json": (json.dumps({"page": {"rows": ROWS}}), {"rows_at": "page.rows"}),
    "data.CSV.GZ": (gzip.compress(CLEAN.encode()), {}),
    "data.jsonl.gz": (gzip.compress("\n".join(map(json.dumps, ROWS)).encode()), {}),
    "data.parquet": (parquet([row | {"photo": b"\xff"} for row in ROWS]), {}),
    "data.parquet.gz": (gzip.compress(parquet(ROWS)), {}),
    "export": (CLEAN, {"format": "csv"}),
    "colons.csv": (join_cells(":"), {"separator": ":"}),
    "headerless.csv": (join_cells(";").partition("\n")[2], {"columns": list(ROWS[0])}),
    "long-title.csv": ("note\n" * 60 + CLEAN, {"header_line": 61}),
    "data [final].csv": (CLEAN, {}),
    "plain.xlsx": (workbook(Data=CELLS), {}),
    "titled.xlsx": (
        workbook(Notes=[["read me"]], Data=[[], [None, "Export"], [], *([None, *r] for r in CELLS)]),
        {},
    ),
    "two-sheets.xlsx": (workbook(Old=CELLS[:2], New=CELLS), {"sheet": "new"}),
    "headerless.xlsx": (workbook(Data=CELLS[1:]), {"columns": list(ROWS[0])}),
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_reads_as_the_clean_file(read, name):
    content, settings = FORMATS[name]
    assert read(content, name, **settings) == EXPECTED


def test_a_sheets_rows_keep_their_numbers_and_two_likely_sheets_need_a_choice(read):
    with pytest.raises(InputError, match="line 7: column 'lost' holds 'maybe'"):
        read(workbook(Data=[[], [], *CELLS, ["x", "NA", "low", "maybe"]]), "data.xlsx")
    with pytest.raises(InputError, match=r"\['Old', 'New'\].*`sheet`"):
        read(workbook(Old=CELLS, New=CELLS), "data.xlsx")


@pytest.mark.parametrize("name", ["data.xlsx", "data.parquet"])
def test_typed_cells_read_as_their_text(tmp_path, name):
    row = {"count": 12, "price": 1.5, "when": datetime(2025, 3, 4, 9, 30), "lost": True}
    content = parquet([row]) if "parquet" in name else workbook(Data=[list(row), list(row.values())])
    source = {"state": ["count", "price", "when"], "questions": {"lost": QUESTIONS["lost"]}}
    (record,) = make_records(tmp_path, {name: content}, source)
    assert record.state == {"count": "12", "price": "1.5", "when": "2025-03-04T09:30:00"}


@pytest.mark.parametrize(
    ("files", "texts"),
    [
        ("t", "abc"),
        ("t/", "abc"),
        ("t/*/1.parquet", "ac"),
        ("**/2.*", "b"),
        (["t/lost=yes", "t/*/1.*"], "abc"),
    ],
)
def test_folders_and_globs_with_columns_in_folder_names(tmp_path, files, texts):
    names = {"t/lost=yes/1.parquet": "a", "t/lost=yes/2.parquet": "b", "t/lost=no/1.parquet": "c"}
    content = {name: parquet([{"text": text}]) for name, text in names.items()}
    content |= {"t/_SUCCESS": "", "t/.part.crc": "", "t/notes.md": "", "t/README.txt": "about"}
    source = {"files": files, "state": "text", "questions": {"lost": QUESTIONS["lost"]}}
    found = sorted((r.state, r.questions["lost"].label) for r in make_records(tmp_path, content, source))
    assert found == [(text, text != "c") for text in texts]


def test_a_label_merged_down_a_column_holds_for_each_row(read):
    book = openpyxl.load_workbook(io.BytesIO(workbook(Data=[[], *([None, *row] for row in CELLS)])))
    book["Data"].merge_cells("D4:D5")
    book.save(buffer := io.BytesIO())
    assert read(buffer.getvalue(), "data.xlsx") == EXPECTED


def test_a_files_own_column_wins_over_its_folders_name(read):
    assert read(CLEAN, "Team=v2/data.csv") == EXPECTED


@pytest.mark.parametrize("variant", ["clean", "semicolons", "tabs", "title above", "empty rows"])
def test_a_function_gets_the_header_without_the_recipe_naming_it(read, tmp_path, variant):
    (tmp_path / "own.py").write_text("def same(row):\n    return row\n")
    assert read(VARIANTS[variant], function=f"{tmp_path}/own.py:same") == EXPECTED


def test_another_encoding_is_named_in_the_recipe(read):
    with pytest.raises(InputError, match=r"not utf-8 text.*`encoding`"):
        read(CLEAN.encode("cp1252"))
    assert read(CLEAN.encode("cp1252"), encoding="cp1252") == EXPECTED
    assert read("\ufeff" + CLEAN, encoding="UTF-8") == EXPECTED


def test_literal_quotes_in_a_tsv_never_swallow_rows(read):
    content = 'text\tteam\trush\tlost\n"open\ta\tlow\tno\nshut"\tb\tlow\tno\n'
    with pytest.raises(InputError, match=r"line 2.*`quotes: false`"):
        read(content + 'a 5" nail\ta\tlow\tno\n', "data.tsv")
    assert [row[0] for row in read(content, "data.tsv", quotes=False)] == ['"open', 'shut"']


def test_a_comma_and_a_line_break_in_a_quoted_text_are_just_text(read):
    lost = {"lost": QUESTIONS["lost"]}
    assert read('text,lost\n"Hi, all\nthanks",no\n', questions=lost) == [("Hi, all\nthanks", False)]


def test_levels_named_by_numbers_are_not_taken_for_positions(read):
    stars = {"stars": {"type": "score", "label": "stars", "criteria": ["1", "2", "3"]}}
    assert read("text,stars\na,1\nb,3\n", questions=stars) == [("a", 0), ("b", 2)]
    with pytest.raises(InputError, match="line 2"):
        read("text,stars\na,0\n", questions=stars)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("data.csv", "", "no rows"),
        ("data.csv", HEADER, "no rows"),
        ("data.csv", "a,b,low,true\n", "`columns` if it has no header"),
        (
            "data.csv",
            CLEAN.replace("team", "teams"),
            "line 1: there is no column 'team'. Did you mean 'teams'",
        ),
        ("data.csv", "text,text,team,rush,lost\n", "2 columns are named 'text'"),
        ("data.csv", CLEAN.replace("plain", "pla,in"), "line 4: the row has 5 fields"),
        ("data.csv", "text,team,rush,lost,note\na,b,low,no\n", "line 2: the row has 4 fields"),
        (
            "data.csv",
            "team,rush,lost,text,note\na,low,no,fine,\nb,low,no,fine, but raw,\n",
            "line 3: the row has 6",
        ),
        (
            "data.csv",
            HEADER + '"open,a,low,no\nnext,b,low,no\n9",a,low,no\n',
            "line 2 has a quoted field that runs over",
        ),
        ("data.csv", HEADER + "a,1,low,no\nb,1.0,low,no\n", "holds only '1'"),
        ("data.csv", CLEAN.replace("low", "loww"), "Did you mean 'low'"),
        ("data.csv", CLEAN + "short,NA\n", "line 6: the row has 2 fields"),
        ("data.csv", CLEAN + '"never closed,NA,low,true\n', "line 6: a quoted field is broken"),
        ("data.csv", CLEAN.replace("plain", ""), "line 4: column 'text' is empty"),
        ("data.csv", CLEAN.replace("01", ""), "line 4: column 'team' is empty"),
        ("data.csv", CLEAN.replace("false", "maybe"), "line 4: column 'lost' holds 'maybe'"),
        ("data.csv", CLEAN.replace("low", "2"), "line 2: column 'rush' holds '2'"),
        ("data.csv", HEADER + "".join(f"a,{n},low,no\n" for n in range(300)), "more than 255"),
        ("data.jsonl", '\n{"text": ', "line 2: not valid JSON"),
        ("data.jsonl", "1", "line 1: not a JSON object"),
        ("data.xlsx", "PK", "not a workbook"),
        ("data.parquet", "PAR1", "Cannot read data.parquet"),
        ("data.csv.gz", gzip.compress(CLEAN.encode(), mtime=0)[:-20], "Cannot read data.csv.gz"),
        ("data.json", '[{"text": "a"}, {', "not valid JSON after 1 rows"),
        ("data.json", '{"data": [{"text": "a"}]}', "`rows_at`"),
        pytest.param("data.json", "[" * 5000 + "]" * 5000, "nested|not a JSON object", id="deep array"),
        pytest.param("data.json", '[{"text":' + "[" * 5000 + "]" * 5000 + "}]", "nested", id="deep value"),
        ("data.jsonl", '{"text": "\\ud800", "team": "a"}\n{"text": "b", "team": "b"}', "line 1"),
        pytest.param("data.csv", workbook(Data=CELLS), "a workbook.*End its name in .xlsx", id="workbook"),
        ("data.csv", gzip.compress(CLEAN.encode(), mtime=0), "compressed.*End its name in .gz"),
        ("data.csv", CLEAN.replace("01", "#N/A"), "line 4: column 'team' is empty, or holds a mark"),
        ("data.csv", CLEAN.replace("01", "\\N"), "line 4: column 'team' is empty, or holds a mark"),
        ("data.dat", CLEAN, "`format`"),
    ],
)
def test_a_bad_file_names_its_line_and_the_cause(read, name, content, message):
    with pytest.raises(InputError, match=message):
        read(content, name)


def test_a_valid_field_that_looks_like_rows_is_read_and_remarked_on(read, caplog):
    lost = {"lost": QUESTIONS["lost"]}
    content = 'text\tlost\n"open\tno\nshut"\tyes\n'
    assert read(content, "data.tsv", lost) == [("open\tno\nshut", True)]
    assert "line 2 has a quoted field that runs over" in caplog.text
    caplog.clear()
    assert read(content, "data.tsv", lost, quotes=True) and not caplog.text


def test_a_row_called_total_is_data_if_rows_follow_it(read):
    assert read("text,team\nTotal,1\nmore,2\n", questions={"team": QUESTIONS["team"]})[0] == ("Total", "1")


def test_an_option_of_one_row_or_of_the_test_file_alone_is_remarked_on(tmp_path, caplog):
    files = {"train.csv": "text,y\na,x\nb,x\nc,z\nd,z\ne,zz\n", "test.csv": "text,y\nf,-1\ng,-1\n"}
    source = {"state": "text", "questions": {"y": {"type": "choice", "label": "y"}}}
    make_records(tmp_path, files, source | {"files": {"train": "train.csv", "test": "test.csv"}})
    slips, withheld = caplog.messages
    assert "only one row has" in slips and "'zz'" in slips and "'-1'" not in slips
    assert "no training file has" in withheld and "'-1'" in withheld


def test_a_column_that_cannot_be_read_matters_only_if_it_is_used(read, tmp_path):
    typed = pyarrow.Table.from_pylist(ROWS).append_column("uuid", pyarrow.array([b"\xff" * 16] * 3))
    typed = typed.append_column("until", pyarrow.array([2**63 - 1, 0, -(2**62)], pyarrow.timestamp("us")))
    pyarrow.parquet.write_table(typed, buffer := io.BytesIO())
    assert read(buffer.getvalue(), "data.parquet") == EXPECTED
    assert "state: text" in starter_recipe(str(tmp_path / "data.parquet"), ["text"], ["team"])
    for column, cause in (("uuid", "bytes"), ("until", "a timestamp")):
        with pytest.raises(InputError, match=f"line 1: column '{column}' holds {cause}"):
            read(buffer.getvalue(), "data.parquet", group=column)


def test_commas_between_fasttext_labels_are_no_part_of_them(tmp_path):
    lines = [
        "__label__a, __label__b, one, two",
        "__label__a,__label__b x",
        "__label__a , y",
        "z __label__b,1;",
    ]
    (tmp_path / "t.txt").write_text("\n".join(lines))
    (file,) = list_files(".", str(tmp_path / "t.txt"))
    rows = Input(file, Layout(format="fasttext"), Wanted()).rows()
    assert [tuple(row.values.values()) for row in rows] == [
        ("one, two", ["a", "b"]),
        ("x", ["a", "b"]),
        ("y", ["a"]),
        ("z", ["b,1"]),
    ]


@pytest.mark.parametrize("name", ["t.arff", "t.ARFF.gz", "t.txt"])
@pytest.mark.parametrize("overrides", [[], ["format=csv"]])
def test_arff_is_refused_by_name(tmp_path, name, overrides):
    content = (
        b"% About\n\n@RELATION t\n\n@attribute text string\n@attribute y {a,b}\n@data\n'x, y',a\n'z',b\n"
    )
    (tmp_path / name).write_bytes(gzip.compress(content) if "gz" in name else content)
    with pytest.raises(InputError, match=r"ARFF.*Convert it to CSV"):
        starter_recipe(str(tmp_path / name), overrides=overrides)


@pytest.mark.parametrize("rows_before", [0, 40])
@pytest.mark.parametrize(
    ("text", "is_stray"),
    [
        ("I paid, twice.\nPlease, help.", False),
        ("Dear team,\nit was 1,200 in all", False),
        ("See part A, section 6\n16, and reply.", False),
        ("open,a\n42,shut", True),
        ("open,b\n42,between,a\n43,shut", True),
    ],
)
def test_only_lines_that_suit_the_columns_look_like_rows(read, caplog, text, is_stray, rows_before):
    rows = [[n, f"box {n}", "ab"[n % 2]] for n in range(44)]
    rows[rows_before][1] = text
    assert len(read(table([["id", "text", "team"], *rows]), questions={"team": QUESTIONS["team"]})) == 44
    assert ("runs over" in caplog.text) == is_stray


def test_two_stray_quotes_on_neighbouring_rows_of_two_columns_are_remarked_on(read, caplog):
    read('text,team\nx,a\ny,b\n"open,a\na nail of 5",b\n', questions={"team": QUESTIONS["team"]})
    assert "line 4 has a quoted field that runs over" in caplog.text
