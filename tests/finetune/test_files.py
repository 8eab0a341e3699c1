"""Files as people save them give a clean file's examples, or a message with the file, the line and the cause."""

import csv
import datetime
import io
import json
import re
import sys
import tracemalloc
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from looptrainer.finetune._data import workers
from looptrainer.finetune._data.records import MOST_CHARACTERS
from tests.harness.jobs import command, dry_run, jsonl, refusal
from tests.harness.ranks import forked

PAIRS = [
    ("Café “crème”, 2 €?", "NA"),
    ("null", "007"),
    ('Say "hi"; twice', "hi,\nhi"),
    (" =1+1", "1.50"),
    ("When?", "2024-01-02"),
]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(header=("question", "answer"), rows=PAIRS, **dialect):
    csv.writer(text := io.StringIO(), lineterminator="\n", **dialect).writerows([header, *rows])
    return text.getvalue()


def saved(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def pairs(report):
    found = (re.fullmatch(r"(?s).*user\n(.*)<\|end\|>\n.*nt\n(.*)<\|end\|>\n", e["text"]) for e in report["examples"])
    return [match.groups() for match in found]


SAVED = {
    "clean.csv": table(),
    "clean.tsv": table(delimiter="\t"),
    "clean.jsonl": LINES,
    "clean.json": json.dumps(ROWS, indent=2),
    "CAPITALS.CSV": table(),
    "bom.csv": table().encode("utf-8-sig"),
    "bom.jsonl": LINES.encode("utf-8-sig"),
    "utf16.tsv": table(delimiter="\t").encode("utf-16"),
    "utf16-without-a-mark.jsonl": LINES.encode("utf-16-le"),
    "utf32.csv": table().encode("utf-32"),
    "windows.csv": table().encode("cp1252"),
    "windows.jsonl": LINES.encode("cp1252"),
    "crlf.csv": table().replace("\n", "\r\n"),
    "cr.csv": table().replace("\n", "\r"),
    "crlf.jsonl": LINES.replace("\n", "\r\n"),
    "semicolons.csv": table(delimiter=";"),
    "excel-hint.csv": "sep=;\n" + table(delimiter=";"),
    "header.csv": table((" Question", "ANSWER ")),
    "keys.jsonl": LINES.replace('"answer"', '"Answer "', 2),
    "blank-rows.csv": table(rows=[(), *PAIRS[:2], ("", ""), (" ",), *PAIRS[2:], ()]),
    "blank-rows.jsonl": "\n" + LINES.replace("\n", "\n \n"),
    "title.csv": "Text,\n,\n# Exported: 1 May, 2024\n" + table(),
    "spaces.csv": "question, answer\n" + table(quoting=csv.QUOTE_ALL).partition("\n")[2].replace('","', '", "'),
    "index.csv": table(("", "question", "answer", ""), [(i, *pair, "") for i, pair in enumerate(PAIRS)]),
    "joined.csv": table(rows=PAIRS[:2]) + "\ufeff" + table(rows=PAIRS[2:]),
    "array.jsonl": json.dumps(ROWS),
    "lines.json": LINES,
    "indented.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "excel-unicode.txt": table(delimiter="\t").encode("utf-16"),
    "lines.txt": LINES,
    "number.jsonl": LINES.replace('"1.50"', "1.50"),
}


@pytest.mark.parametrize("name", SAVED)
def test_the_examples_are_those_typed(model, name):
    assert pairs(dry_run(model, saved(name, SAVED[name]))) == PAIRS


def test_parquet_and_several_files_at_once(model):
    pq.write_table(pa.Table.from_pylist(ROWS), "a.parquet")
    pq.write_table(pa.table({"Prompt": ["n"], "Completion": [12]}), "b.parquet")
    report = dry_run(model, "a.parquet", "b.parquet", saved("c.csv", table()))
    assert pairs(report) == [*PAIRS, ("n", "12"), *PAIRS]
    assert report["formats"] == ["question/answer", "prompt/completion"]


def test_one_column_needs_no_quotes(model):
    report = dry_run(model, saved("a.csv", "text\nYes, and; no\n007\n"))
    assert [example["text"] for example in report["examples"]] == ["Yes, and; no<|eos|>", "007<|eos|>"]


def test_an_encoding_can_be_named_and_windows_1252_is_announced(model):
    russian = saved("a.csv", table(rows=[("Привет", "Здравствуйте")]).encode("cp1251"))
    assert re.search("a.csv, line 2: .*broken character.*encoding", refusal(model, russian))
    assert pairs(dry_run(model, russian, "--encoding", "cp1251")) == [("Привет", "Здравствуйте")]
    assert "read as Windows-1252" in dry_run(model, saved("b.csv", SAVED["windows.csv"]))["said"]


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1250", "Jak się masz?"),
        ("cp1250", "Dzień dobry"),
        ("cp1250", "mąka"),
        ("iso8859-2", "Cześć"),
        ("cp1250", "Dobrý večer"),
        ("cp1250", "Hvala, doviđenja"),
        ("cp1254", "teşekkürler"),
        ("cp1251", "Да"),
        ("cp932", "はい"),
    ],
)
def test_another_legacy_encoding_is_never_garbled(model, encoding, text):
    name = saved(
        "a.csv", table(rows=[("café", "a") if encoding == "cp1250" else ("a", "b"), (text, "ok")]).encode(encoding)
    )
    assert re.search("a.csv, line 3: .*name its encoding", refusal(model, name))
    assert pairs(dry_run(model, name, "--encoding", encoding))[1] == (text, "ok")


@pytest.mark.parametrize(
    "text", ["¿Cómo estás, señor?", "Ça va très bien, merci", "São João não", "Smørrebrød", "Größe"]
)
def test_western_languages_need_no_encoding_named(model, text):
    assert pairs(dry_run(model, saved("a.csv", table(rows=[(text, "ok")]).encode("cp1252")))) == [(text, "ok")]


def test_an_excel_workbook(model):
    workbook = openpyxl.Workbook()
    for row in [
        ["Our questions"],
        [],
        ["Question", "Answer"],
        *PAIRS,
        [],
        ["Sum?", 12.0],
        ["Day?", datetime.date(2024, 1, 2)],
    ]:
        workbook.active.append(row)
    workbook.create_sheet("Notes").append(["Ask Ann"])
    workbook.save("a.xlsx")
    report = dry_run(model, "a.xlsx")
    assert pairs(report) == [*PAIRS, ("Sum?", "12"), ("Day?", "2024-01-02")]
    assert "hidden or of no known format: Notes" in report["said"]


def peak_growth(*arguments):
    """A refusal, and how many MB the process's peak grew by until then."""
    Path("/proc/self/clear_refs").write_text("5")

    def peak():
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1000

    before = peak()
    return refusal(*arguments), peak() - before


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
@pytest.mark.parametrize("kind", ["repeated", "different", "one among many", "picture"])
def test_a_small_file_that_unpacks_to_gigabytes_is_refused_before_that(vision_model, kind):
    def write():
        if kind == "picture":
            Image.new("1", (13_000, 13_000)).save("a.png")
            return pq.write_table(pa.table({"image": ["a.png"], "text": ["a"]}), "a.parquet")
        cells = {
            "repeated": lambda: pa.DictionaryArray.from_arrays([0] * 64, ["a" * 30_000_000]),
            "different": lambda: [letter * 30_000_000 for letter in "abcdefgh"],
            "one among many": lambda: ["a" * 300_000_000, *map(str, range(1000))],
        }[kind]()
        options = {"compression": "zstd", "store_schema": False, "write_statistics": False}
        return pq.write_table(pa.table({"text": cells}), "a.parquet", **options)

    assert forked(write) == 0
    message, growth = peak_growth(vision_model, "a.parquet")
    assert ("the limit of" in message, growth < 200) == (True, True)


def test_windows_1252_is_found_far_into_a_file(model):
    rows = [{"text": "a", "other": "x" * 600_000}] * 2 + [{"text": "é"}]
    content = "\n".join(json.dumps(row, ensure_ascii=False) for row in rows).encode("cp1252")
    assert dry_run(model, saved("a.jsonl", content))["examples"][-1]["text"] == "é<|eos|>"


BROKEN = {
    "comma.csv": (table() + "a,b,c\n", "line 8: the header has 2 columns, but this row has 3"),
    "short.csv": (table() + "a\n", "line 8: the header has 2 columns, but this row has 1"),
    "quote.csv": (table() + 'a,"b\nc,d\n', "line 8: a quote is not closed"),
    "twice.csv": (table(("question", "answer", "Answer")), "line 1: two columns are called 'answer'"),
    "unknown.csv": ("foo,bar\n1,2\ntext,3\n", r"the columns \('foo', 'bar'\) are of no known format.*--columns"),
    "header-only.csv": ("question,answer\n", "has no rows"),
    "empty.jsonl": ("", "has no rows"),
    "mixed.jsonl": (LINES.encode() + '{"question": "é", "answer": "a"}'.encode("cp1252"), "line 6: .*broken character"),
    "half.jsonl": (LINES + '{"question": "\\ud83d", "answer": "a"}', "line 6: .*broken character"),
    "cut.jsonl": (LINES[:-10], "line 5: this is not valid JSON"),
    "cut.json": (json.dumps(ROWS, indent=1)[:-1], "line 22: the file ends inside an array"),
    "python.jsonl": (LINES + "{'question': 'a'}\n", "line 6: this is not valid JSON"),
    "twice.jsonl": (
        LINES + '{"question": "a", "answer": "b", "answer": "c"}',
        "line 6: the key 'answer' is there twice",
    ),
    "lacking.jsonl": (LINES + '{"question": "a"}', "line 6: this row has no 'answer'"),
    "list.jsonl": (LINES + '{"question": "a", "answer": ["b"]}', "line 6: the completion is not text"),
    "object.json": (
        json.dumps([*ROWS, {"question": {"a": 1}, "answer": "b"}]),
        "line 1, row 6: the prompt is not text",
    ),
    "strings.json": ('["a", "b"]', "line 1: a row must be an object"),
    "wrapped.json": (json.dumps({"data": ROWS}), r"the columns \('data'\) are of no known format"),
    "role.jsonl": ('{"messages": [{"role": "narrator", "content": "a"}]}', "line 1: turn 1 has the role 'narrator'"),
    "excel.csv": (b"PK\x03\x04 and so on", "is a ZIP or Excel file"),
    "cut.parquet": (b"PAR1 and so on", "is not whole Parquet"),
    "notes.docx": ("a", "is not a JSONL, JSON, CSV, TSV, Parquet, Excel, text or Markdown file"),
    "cut.xlsx": (b"PK\x03\x04 and so on", "is not a whole Excel workbook"),
    "wide.csv": (table(["text", *range(100_000)], [["a"] * 100_001]), "line 1: .*limit of 1,000 columns"),
    "wide.jsonl": (json.dumps(dict.fromkeys(["text", *range(2000)], "a")), "line 1: .*limit of 1,000 columns"),
    "long.jsonl": (LINES + json.dumps({"text": "a" * 3 * MOST_CHARACTERS}), "line 6: the row is longer than the limit"),
    "just-too-long.jsonl": (json.dumps({"text": "a" * MOST_CHARACTERS}), "line 1: the row is longer than the limit"),
    "long.csv": (table() + 'a,"' + "b\n" * MOST_CHARACTERS, "line 8: the row is longer than the limit"),
    "deep.jsonl": (LINES + '{"question": ' + "[" * 500_000, "line 6: the row is nested deeper"),
    "nested.jsonl": ('{"messages": ' + "[" * 40 + "]" * 40 + "}", "line 1: the row is nested deeper"),
    "turns.jsonl": (json.dumps({"messages": [{"role": "user", "content": "a"}] * 1001}), "limit of 1000 turns"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_fault_is_named(model, name):
    content, message = BROKEN[name]
    assert re.search(f"{name}.*{message}", refusal(model, saved(name, content)))


def test_a_mistyped_file_is_not_looked_for_on_the_hub(model):
    jsonl(ROWS, "rows.jsonl")
    assert refusal(model, "row.jsonl").endswith("There is no file row.jsonl. Did you mean 'rows.jsonl'?")


def test_a_few_empty_rows_are_dropped_by_name_and_many_are_refused(model):
    report = dry_run(model, saved("a.csv", table(rows=[*PAIRS, ("a", " ")])))
    assert (pairs(report), report["rows"]["dropped_empty"]) == (PAIRS, 1)
    assert "a.csv, line 8: the completion is empty" in report["said"]
    assert "3 of 8 rows for training are empty" in refusal(model, saved("b.csv", table(rows=PAIRS + [("a", "")] * 3)))


def test_control_characters_do_not_reach_the_terminal(model):
    status, out, errors = command(model, jsonl([{"text": "a\x1b[2J[red]a", "\x1b[1m": ""}]), "--dry-run")
    assert (status, "\x1b" in out + errors) == (0, False)
    assert r"x1b[2J[red]a" in out


@pytest.mark.parametrize(("kind", "cores"), [("jsonl", 1), ("json", 1), ("csv", 1), ("jsonl", 2)])
def test_memory_does_not_grow_with_the_file(model, monkeypatch, kind, cores):
    # Whether workers start depends on the clock, and they take a few tasks ahead. Both files fill that queue.
    monkeypatch.setattr(workers, "_cores", lambda: cores if sys.platform == "linux" else 1)
    monkeypatch.setattr(workers, "_SECONDS_ALONE", -1)

    def peak(count):
        rows = [{"text": "a", "other": "x" * 100_000}] * count
        lines = table(("text", "other"), map(dict.values, rows)) if kind == "csv" else "\n".join(map(json.dumps, rows))
        name = saved(f"a.{kind}", json.dumps(rows) if kind == "json" else lines)
        tracemalloc.start()
        try:
            assert dry_run(model, name)["rows"]["read"] == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)  # The first run imports modules.
    assert peak(800) < 1.5 * peak(100)
