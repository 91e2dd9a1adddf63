"""Files as people save them give the clean file's records, or a message that names the cause."""

import json

import pytest

from branchwise import InputError
from branchwise_pipelines.ingest.records import file_records, source_files
from branchwise_pipelines.recipe import Recipe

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
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        source = {"files": name, "state": "text", "questions": questions, **settings}
        recipe = Recipe.model_validate({"name": "t", "data_root": tmp_path, "sources": [source]})
        (file,) = source_files(recipe, recipe.sources[0])
        return [(r.state, *(q.label for q in r.questions.values())) for _, r in file_records(file)]

    return read


def separated_by(separator):
    return CLEAN.replace(",", separator).replace(f"Où{separator}", "Où,")


VARIANTS = {
    "clean": CLEAN,
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "carriage returns": CLEAN.replace("\n", "\r"),
    "semicolons": separated_by(";"),
    "tabs": separated_by("\t"),
    "spaces after commas": separated_by(", "),
    "header case and spaces": CLEAN.replace("text,team", " Text ,TEAM"),
    "title above": "Ticket export, by team\n\n" + CLEAN,
    "empty rows": CLEAN.replace("plain", "\n,,,\nplain") + "\n\n",
    "trailing separators": CLEAN.replace("e\n", "e,,\n"),
    "look-alike labels": CLEAN.replace("more,NA", "more,\uff2e\uff21.").replace("low", "low."),
    "repeated header": CLEAN.replace("more", HEADER + "more"),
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


def test_another_encoding_is_named_in_the_recipe(read):
    with pytest.raises(InputError, match=r"not utf-8 text.*`encoding`"):
        read(CLEAN.encode("cp1252"))
    assert read(CLEAN.encode("cp1252"), encoding="cp1252") == EXPECTED
    assert read("\ufeff" + CLEAN, encoding="UTF-8") == EXPECTED


def test_literal_quotes_in_a_tsv_never_swallow_rows(read):
    content = 'text\tteam\trush\tlost\n"open\ta\tlow\tno\nshut"\tb\tlow\tno\n'
    with pytest.raises(InputError, match=r"line 2.*`quotes: false`"):
        read(content, "data.tsv")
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
        ("data.csv", "", "is empty"),
        ("data.csv", HEADER, "no rows"),
        ("data.csv", "a,b,low,true\n", "Add a header"),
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
            "line 2: a quoted field runs over",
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
        ("data.jsonl", "[1]", "line 1: not a JSON object"),
        ("data.xlsx", "PK", "must end in"),
    ],
)
def test_a_bad_file_names_its_line_and_the_cause(read, name, content, message):
    with pytest.raises(InputError, match=message):
        read(content, name)
