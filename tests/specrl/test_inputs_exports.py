"""Files as pandas, Hugging Face's datasets and spreadsheets export them."""

import csv
import json
import sys
from datetime import datetime

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from specrl.engine.errors import InputError
from specrl.inputs.arrivals import Arrival, read_arrivals
from specrl.inputs.prompts import read_prompts

ROWS = [{"prompt": "Why?", "max_tokens": 5}, {"prompt": "How?", "max_tokens": None}]
USER = {"role": "user", "content": 'It\'s "1 2" {a} {b}\n?'}
ANSWER = {"role": "assistant", "content": "So."}


def read_json(folder, value):
    (folder / "p.json").write_text(json.dumps(value))
    return read_prompts(folder / "p.json")


def read_cells(folder, column, *cells):
    with (folder / "p.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["", column], *enumerate(cells)])
    return read_prompts(folder / "p.csv")


def save(path, table):
    if path.suffix == ".parquet":
        pq.write_table(table, path)
    elif path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        book.active.append(["Notes"])
        sheet = book.create_sheet("Data")
        for row in (["A title"], [], table.column_names, *(list(row.values()) for row in table.to_pylist())):
            sheet.append(row)
        book.save(path)
    else:
        with (pa.ipc.new_stream if path.suffix == ".arrow" else pa.ipc.new_file)(path, table.schema) as file:
            file.write_table(table)
    return path


@pytest.mark.parametrize(
    "frame",
    [
        {"prompt": {"0": "Why?", "1": "How?"}, "max_tokens": {"0": 5.0, "1": None}},
        {"a": ROWS[0], "b": ROWS[1]},
        {"columns": ["prompt", "max_tokens"], "index": [0, 1], "data": [["Why?", 5], ["How?", None]]},
        {"schema": {"fields": [{"name": "prompt"}]}, "data": ROWS},
        {"prompt": ["Why?", "How?"], "max_tokens": [5, None]},
        {"turns": [["Why?", "And?"], ["How?"]], "max_tokens": [5, None]},
    ],
    ids=["columns", "index", "split", "table", "to_dict", "to_dict of turns"],
)
def test_a_data_frame_in_json_gives_its_rows(tmp_path, frame):
    prompts = read_json(tmp_path, frame)
    assert [(each.text, each.settings) for each in prompts] == [("Why?", {"max_tokens": 5}), ("How?", {})]


def test_a_lone_chat_is_no_data_frame(tmp_path):
    assert [prompt.text for prompt in read_json(tmp_path, {"turns": ["Why?", "And?"]})] == ["Why?"]
    assert [prompt.messages for prompt in read_json(tmp_path, {"prompt": [USER, ANSWER]})] == [[USER]]


@pytest.mark.parametrize("column", ["prompt", "messages"])
def test_a_chat_in_a_cell_is_a_chat(tmp_path, column):
    cells = json.dumps([USER, ANSWER]), repr([USER, ANSWER]), f"[{USER}\n {ANSWER}]"
    assert [prompt.messages for prompt in read_cells(tmp_path, column, *cells)] == [[USER]] * 3


def test_turns_that_numpy_printed_are_not_joined(tmp_path):
    prompts = read_cells(tmp_path, "turns", "['Write' 'Rewrite']", "[\"Don't\"\n 'Do']")
    assert [prompt.text for prompt in prompts] == ["Write", "Don't"]


def test_a_cell_that_only_resembles_a_list_stays_text(tmp_path):
    cells = ["[INST] Hi [/INST]", '[{"a": 1}]', "['b', 'a'] sorted is?", "[]", "[1, 2]"]
    assert [prompt.text for prompt in read_cells(tmp_path, "prompt", *cells)] == cells


def test_a_cell_that_is_no_literal_advises_json_lines(tmp_path):
    with pytest.raises(InputError, match=r"line 2: .*Export the data as JSON Lines"):
        read_cells(tmp_path, "prompt", "[{'role': 'user', 'content': array(['a'], dtype=object)}]")


@pytest.mark.parametrize("name", ["t.parquet", "t.arrow", "t.feather", "t.xlsx"])
class TestBinaryTables:
    def test_prompts_load(self, tmp_path, name):
        table = pa.Table.from_pylist(ROWS)
        prompts = read_prompts(save(tmp_path / name, table))
        assert [(each.text, each.settings) for each in prompts] == [("Why?", {"max_tokens": 5}), ("How?", {})]
        assert prompts[1].line == (5 if name == "t.xlsx" else 2)

    def test_a_trace_loads(self, tmp_path, name):
        times = [datetime(2024, 5, 9, 23, 59, 58, 500_000), datetime(2024, 5, 10)]
        table = pa.table({"TIMESTAMP": times, "ContextTokens": [1200, 4], "GeneratedTokens": [3, 9]})
        assert read_arrivals(save(tmp_path / name, table)) == [Arrival(0, 1200, 3), Arrival(1.5, 4, 9)]

    def test_a_file_cut_short_is_refused(self, tmp_path, name):
        path = save(tmp_path / name, pa.Table.from_pylist(ROWS))
        path.write_bytes(path.read_bytes()[:-20])
        with pytest.raises(InputError, match="cannot be read as"):
            read_prompts(path)

    def test_a_missing_library_names_the_extra(self, tmp_path, monkeypatch, name):
        path = save(tmp_path / name, pa.Table.from_pylist(ROWS))
        for module in ("pyarrow", "python_calamine"):
            monkeypatch.setitem(sys.modules, module, None)
        with pytest.raises(InputError, match=r"pip install '\.\[tables\]'"):
            read_prompts(path)


def test_a_workbooks_error_cell_is_not_taken_for_an_empty_one(tmp_path):
    table = pa.table({"prompt": ["Why?", "How?"], "temperature": ["0.5", "#DIV/0!"]})
    good, bad = read_prompts(save(tmp_path / "p.xlsx", table))
    assert (
        good.settings == {"temperature": 0.5}
        and "temperature must be a number, but is '#DIV/0!'" in bad.error
    )


def test_parquet_keeps_chats_narrow_floats_and_nanoseconds(tmp_path):
    table = pa.table({"messages": [[USER, ANSWER]], "top_p": pa.array([0.7], pa.float32())})
    (prompt,) = read_prompts(save(tmp_path / "p.parquet", table))
    assert (prompt.messages, prompt.settings) == ([USER], {"top_p": 0.7})
    times = pa.array([1, 1_500_000_001], pa.timestamp("ns", "UTC"))
    table = pa.table({"time": times, "prompt_tokens": [1, 1], "output_tokens": [1, 1]})
    assert read_arrivals(save(tmp_path / "t.parquet", table))[-1].time == 1.5
