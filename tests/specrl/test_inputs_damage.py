import contextlib
import gzip
import json
import math
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specrl.engine.errors import InputError
from specrl.inputs import limits
from specrl.inputs.arrivals import read_arrivals
from specrl.inputs.prompts import read_prompts

CHAT = [{"role": "user", "content": "Café?"}]
BATCH = {
    "custom_id": "a",
    "url": "/v1/chat/completions",
    "body": {"messages": CHAT, "stop": ["x"], "seed": 1},
}
SAMPLES = [
    ("p.jsonl", f'{json.dumps(BATCH)}\n{{"instruction": "a", "instances": [{{"input": "b"}}]}}\n'),
    ("p.json", json.dumps([{"conversations": [{"from": "human", "value": "a"}]}, "b"], indent=1)),
    ("p.json", json.dumps({"version": 1, "data": [{"turns": ["a"], "top_p": 0.5}]})),
    ("p.csv", 'Title\nprompt;temperature;stop\n"a\nb";0,5;["x"]\nc;1;\n'),
    ("p.txt", "One\nTwo\n"),
    ("a.csv", "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:46.68,3,4\n1/2/23 6:15 PM,5,6\n"),
    ("a.tsv", "time_s\tprompt_tokens\toutput_tokens\tslo_ttft\n0,5\t1.200\t4\t1\n2\t5\t6\t\n"),
    ("a.jsonl", '{"timestamp_ms": 0, "input_length": 3, "output_length": 4}\n' * 2),
]
FRAGMENTS = [*'{}[]",;:.-\n\t\\0', "", "null", "1e999", "NaN", "9" * 30, "\\ud800", "+99:99", "²", "```"]
NAMES = [
    "prompt",
    "turns",
    "messages",
    "role",
    "content",
    "body",
    "url",
    "instruction",
    "instances",
    "input",
    "stop",
    "seed",
    "custom_id",
]
NAMES += [
    "max_tokens",
    "logit_bias",
    "columns",
    "data",
    "0",
    "ignore_eos",
    "slo_ttft",
    "time_s",
    "system",
    "context",
    "n",
    "prompt_tokens",
    "output_tokens",
    "text",
]
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["user", "a", "", "1,5"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(NAMES), inner, max_size=4),
    max_leaves=10,
)
SEEDED = settings(max_examples=400, derandomize=True, deadline=None, database=None)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("damaged")


def assert_sound_or_refused(path):
    try:
        for prompt in read_prompts(path):
            assert [prompt.text, prompt.messages, prompt.error].count(None) == 2
    except InputError as error:
        assert path.name in str(error)
    try:
        times = [arrival.time for arrival in read_arrivals(path)]
        assert times[0] == 0 and times == sorted(times) and math.isfinite(times[-1])
    except InputError as error:
        assert path.name in str(error)


@SEEDED
@given(
    sample=st.sampled_from(SAMPLES),
    encoding=st.sampled_from(["utf-8", "utf-8", "utf-8", "utf-16", "gzip"]),
    data=st.data(),
)
def test_damaged_files_give_only_input_errors(folder, sample, encoding, data):
    name, text = sample
    content = gzip.compress(text.encode(), mtime=0) if encoding == "gzip" else text.encode(encoding)
    for _ in range(data.draw(st.integers(1, 3))):
        start = data.draw(st.integers(0, len(content)))
        end = start + data.draw(st.sampled_from([0, 1, 1, 5, len(content)]))
        patch = data.draw(st.sampled_from(FRAGMENTS).map(str.encode) | st.binary(max_size=2))
        content = content[:start] + patch + content[end:]
    (folder / name).write_bytes(content)
    assert_sound_or_refused(folder / name)


@SEEDED
@given(value=JSON_VALUES)
def test_json_of_any_shape_gives_only_input_errors(folder, value):
    (folder / "any.json").write_text(json.dumps(value))
    assert_sound_or_refused(folder / "any.json")


def test_missing_files_and_folders_are_input_errors(tmp_path):
    for path in (tmp_path / "missing", tmp_path):
        with pytest.raises(InputError, match="Cannot read"):
            read_prompts(path)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("limit", "content", "message"),
    [
        ("MAX_FILE_BYTES", "a\n" * 51, "more than 100 bytes"),
        ("MAX_RECORDS", "a\n" * 101, "more than 100 records"),
        ("MAX_TEXT_CHARS", "b" * 101, "line 1: prompt is longer than 100"),
    ],
    ids=["bytes", "records", "text"],
)
def test_limits_hold_also_after_decompression(tmp_path, monkeypatch, pack, limit, content, message):
    monkeypatch.setattr(limits, limit, 100)
    (tmp_path / "p").write_bytes(pack(content.encode()))
    with pytest.raises(InputError, match=message):
        read_prompts(tmp_path / "p")


def test_a_long_cell_is_read_whole(tmp_path):
    (tmp_path / "p.csv").write_text("id,prompt\n1," + "a" * 500_000)
    assert len(read_prompts(tmp_path / "p.csv")[0].text) == 500_000


@pytest.mark.parametrize(
    ("name", "start", "repeated"),
    [
        ("p.json", "[", '"' + "a" * 200 + '",\n'),
        ("p.jsonl", '{"prompt": "a"}\n', '{"prompt": "' + "a" * 200 + "\n"),
        ("p.csv", 'prompt\n"', "a" * 200 + "\n"),
        ("p.txt", "", " " * 100 + "[" * 100),
    ],
    ids=["array", "broken lines", "open quote", "brackets"],
)
def test_time_grows_linearly(tmp_path, name, start, repeated):
    def cpu_seconds(count):
        (tmp_path / name).write_text(start + repeated * count)
        started = time.process_time()
        with contextlib.suppress(InputError):
            read_prompts(tmp_path / name)
        return time.process_time() - started

    # Ten times the input; quadratic work would take a hundred times as long.
    assert min(cpu_seconds(20_000), cpu_seconds(20_000)) < 30 * cpu_seconds(2_000) + 0.2
