"""The files of `acc map`."""

import csv
import io
import tempfile
from pathlib import Path

import pytest
from helpers import write
from hypothesis import given
from hypothesis import strategies as st

import acc_ray as acc
from acc_ray.client.table_files import read_table, write_table

TEXTS = ["Lost, I think; help", "Où est ma carte?"]


def column(path):
    rows, name = read_table(Path(path), "text")
    return [row.get(name) for row in rows]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'id,text\n1,"{0}"\n2,{1}\n'),
        ("a.CSV", '\ufeffID;Text \r\n1;"{0}"\r\n;\r\n\r\n2;{1}'),
        ("a.csv", 'sep=;\nText\nExport of 2 May\n\nid;text;\n1;"{0}";\n2;{1};\n'),
        ("a.csv", 'id, text\r1, "{0}"\rid, text\r2, {1}\r'),
        ("a.tsv", "id\ttext\n1\t{0}\n2\t{1}\n"),
        ("a.csv", 'text\n"{0}"\n{1}\n'),
        ("a.jsonl", '\ufeff{{"text": "{0}"}}\r\n\r\n{{"id": 2, "text": "{1}"}}'),
        ("a.jsonl", '{{"TEXT": "{0}"}}\n{{"TEXT": "{1}"}}\n'),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_rows(name, content):
    assert column(write(name, content.format(*TEXTS))) == TEXTS


def test_a_column_is_found_under_a_heading_in_words():
    assert read_table(write("a.csv", "Task Id,good\nt-1,yes\n"), "task_id")[1] == "Task Id"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,txt\n1,a\n", "Did you mean 'txt'"),
        ("a.csv", "id,text\n1,a\n2,b,c\n", "line 3 has 3 cells"),
        ("a.csv", 'id,text\n1,"open\n2,b\n', "line 2 is not valid CSV"),
        ("a.csv", "text,text\na,b\n", "two columns"),
        ("a.csv", "text\né\n".encode("cp1252"), "Save it as UTF-8"),
        ("a.csv", "", "no rows"),
        ("a.csv", "id,kind\n1,text\n2,image\n", "no column 'text'"),
        ("a.tsv", 'id\ttext\n1\t"Great\n2\tsize 5"\n', "line 2 runs on"),
        ("a.csv", "id,text\n", "no rows"),
        ("a.jsonl", '{"text": "a"}\n[1]\n', "line 2"),
        ("a.parquet", "nonsense", "not a Parquet file"),
        ("a.xlsx", "", "unknown ending"),
    ],
)
def test_a_file_that_cannot_be_read_rightly_is_refused_with_the_cause(name, content, message):
    with pytest.raises(acc.BadInput, match=message):
        column(write(name, content))


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.jsonl", "a.parquet"])
def test_each_row_is_written_as_itself(name):
    rows = [{"text": text, "output": f"label {number}"} for number, text in enumerate(TEXTS)]
    write_table(Path(name), rows)
    assert read_table(Path(name), "text")[0] == rows


def test_tabs_without_quoting_keep_their_quotes():
    assert column(write("a.tsv", 'id\ttext\n1\t"Great" product\n')) == ['"Great" product']


def test_text_never_becomes_a_formula():
    write_table(Path("a.csv"), [{"text": text} for text in ("=1+1", " @cmd", "-2+3", "+1", "-2.5", -3)])
    assert column("a.csv") == ["'=1+1", "' @cmd", "'-2+3", "+1", "-2.5", "-3"]


cells = st.text(st.sampled_from('ab ,;|\t"\né'), min_size=1).filter(lambda t: t.strip() == t and not {*"\t\n"} <= {*t})


@given(
    st.lists(st.tuples(cells, cells), min_size=1, max_size=5), st.sampled_from(",;\t|"), st.sampled_from(["\n", "\r\n"])
)
def test_any_well_formed_csv_is_read_exactly(rows, separator, line_end):
    csv.writer(text := io.StringIO(), delimiter=separator, lineterminator=line_end).writerows([("id", "text"), *rows])
    with tempfile.TemporaryDirectory() as folder:
        assert column(write(Path(folder, "a.csv"), text.getvalue())) == [row[1] for row in rows]
