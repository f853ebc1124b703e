import codecs
import gzip
import json
from collections import Counter
from pathlib import Path

import pytest

import specrl.envs.workload
from specrl.engine.errors import InputError
from specrl.inputs.prompts import Prompt, read_prompts

TEXTS = ["Hello, café", "Why is the sky blue?"]
JSON_LINES = '{"prompt": "Hello, café"}\n{"prompt": "Why is the sky blue?"}\n'
TABLE = 'id,prompt\n1,"Hello, café"\n2,Why is the sky blue?\n'
USER = {"role": "user", "content": "Hi"}


@pytest.fixture
def read(tmp_path):
    def write_and_read(name, content, field=None):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_prompts(path, field)

    return write_and_read


def batch(url, **body):
    return {"custom_id": "a", "method": "POST", "url": url, "body": {"model": "m", **body}}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", "Hello, café\n\n  Why is the sky blue?"),
        ("p.txt", TABLE.replace("id,", "id\t").replace("1,", "1\t").replace("2,", "2\t").encode("utf-16")),
        ("p.jsonl", JSON_LINES),
        ("p.jsonl", "// saved today\n" + JSON_LINES.replace("prompt", "Question").replace("\n", ",\r\n")),
        ("p.jsonl", f"```json\n{JSON_LINES}```\n"),
        ("p.jsonl", codecs.BOM_UTF8 + JSON_LINES.encode()),
        ("p.jsonl", codecs.BOM_UTF16_BE + JSON_LINES.encode("utf-16-be")),
        ("p.jsonl.gz", gzip.compress(JSON_LINES.encode("utf-32"))),
        ("p", gzip.compress(JSON_LINES.encode())),
        ("p.json", JSON_LINES),
        ("p.json", json.dumps(TEXTS)),
        ("p.json", json.dumps([{"turns": [text, "And then?"]} for text in TEXTS], indent=1)),
        ("p.json", json.dumps({"version": 1, "data": [{"text": text} for text in TEXTS]})),
        ("p.json", "\n".join(json.dumps({"instruction": text}, indent=1) for text in TEXTS)),
        ("p.csv", TABLE),
        ("p.csv", TABLE.replace("Hello, café", " Hello, café ")),
        ("p.csv", TABLE.encode("cp1252")),
        ("p.csv", "Prompt\n\n" + TABLE.replace("\n", "\r")),
        ("p.csv", "sep=;\nID;PROMPT;\n;;\n1;Hello, café;\nID;PROMPT;\n2; Why is the sky blue? ;\n"),
        ("p.csv", "prompt\nHello, café\nWhy is the sky blue?\n"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.startswith("p.") else "",
)
def test_every_way_of_saving_gives_the_same_prompts(read, name, content):
    assert [prompt.text for prompt in read(name, content)] == TEXTS


def test_plain_text_that_resembles_other_formats_stays_plain(read):
    lines = ["[INST] Hello [/INST]", "Question, if I may", "Text", "# A heading", "one\u2028line"]
    assert [prompt.text for prompt in read("p.txt", "\n".join(lines))] == lines


def test_skipped_titles_are_reported(read, caplog):
    read("p.csv", ("My prompts\n" + TABLE).encode("cp1252"))
    assert "line 1: 'My prompts' is above the header" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "lines"),
    [
        ("p.jsonl", '\n{"text": "a"}\n\n{"text": "b"}', [2, 4]),
        ("p.json", '[\n{\n"text": "a"},\n{"text": "b"}]', [2, 4]),
        ("p.json", '{"prompts":\n["a",\n\n"b"]}', [2, 4]),
        ("p.csv", 'prompt\n"a\nstill a"\nb', [2, 4]),
    ],
)
def test_prompts_know_their_lines(read, name, content, lines):
    assert [prompt.line for prompt in read(name, content)] == lines


def test_an_instruction_is_followed_by_its_input(read):
    records = [
        {"instruction": "Sort.", "instances": [{"input": "b a", "output": "a b"}]},
        {"instruction": "Sort.", "input": "b a"},
        {"instruction": "Sing.", "instances": [{"input": ""}]},
    ]
    assert [prompt.text for prompt in read("p.json", json.dumps(records))] == ["Sort.\n\nb a"] * 2 + ["Sing."]


def test_chats_end_on_the_turn_to_answer(read):
    records = [
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]},
        {"messages": [{"role": "User", "content": [{"type": "text", "text": "Hi"}]}]},
    ]
    assert read("p.json", json.dumps(records)) == [Prompt(None, [USER], line=1)] * 2


def test_batch_records_keep_their_id_and_settings(read):
    records = [
        batch("/v1/chat/completions", messages=[USER], max_completion_tokens=9, temperature=0, n=1),
        batch("/v1/completions", prompt="Once ", stop="\n", seed=2**62 + 1, top_k=-1, slo_ttft_ms=250),
    ]
    chat, completion = read("p.json", json.dumps(records))
    assert chat == Prompt(None, [USER], 1, "a", settings={"max_tokens": 9, "temperature": 0.0})
    settings = {"stop": ("\n",), "seed": 2**62 + 1, "top_k": 0, "slo_ttft": 0.25}
    assert completion == Prompt("Once ", None, 1, "a", raw=True, settings=settings)


def test_table_settings_follow_the_spreadsheet(read):
    (prompt,) = read("p.csv", "Prompt;Top P;Max tokens;Ignore EOS;seed\nHi;0,9;1.200;TRUE;\n")
    assert prompt.settings == {"top_p": 0.9, "max_tokens": 1200, "ignore_eos": True}


@pytest.mark.parametrize("position", [0, 1, 2])
@pytest.mark.parametrize(
    ("bad_line", "cause"),
    [
        ('{"prompt": "cut sho', "invalid JSON"),
        ('{"prompt": " "}', "prompt is empty"),
        ('{"prompt": 7}', "must be text"),
        (json.dumps(batch("/v1/completions", prompt=["a", "b"])), "list of 2"),
        ('{"prompt": "a", "temperature": 500}', "temperature must be from 0 to 100"),
        ('{"prompt": "a", "min_tokens": 9, "max_tokens": 8}', "min_tokens must be"),
        ('{"prompt": "a", "logit_bias": {"the": 5}}', "logit_bias holds 'the'"),
        ('{"prompt": "a", "logit_bias": {"5": 500}}', "-100 to 100"),
        ('{"prompt": "a", "stop_token_ids": [-1]}', "stop_token_ids must be"),
        ('{"prompt": "a", "stop": "\\ud83d"}', "stop holds"),
        ('{"prompt": "a", "ignore_eos": "maybe"}', "ignore_eos holds 'maybe'"),
        ('{"prompt": "a", "slo_ttft": 0}', "above 0"),
        ('{"prompt": "a", "Prompt": "b"}', "twice"),
        ('{"prompt": "\\ud83d"}', "surrogate"),
        ('{"answer": "a"}', "--prompt-field"),
        ('{"prompt": "a", "temperature": NaN}', "temperature must be a number"),
        ('{"prompt": "a", "max_tokens": true}', "whole number"),
        ('{"prompt": "a", "top_p": 2}', "at most 1"),
        ('{"messages": [{"role": "assistant", "content": "a"}]}', "no user message"),
        ('{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', "Only text"),
        (json.dumps(batch("/v1/embeddings", input="a")), "url must be"),
        (json.dumps(batch("/v1/completions", prompt="a", n=2)), "'n' is not"),
        pytest.param('{"prompt": ' + "[" * 100_000, "nested", id="deeper than the stack"),
    ],
)
def test_a_bad_record_keeps_its_place(read, bad_line, cause, position):
    lines = JSON_LINES.splitlines()
    lines.insert(position, bad_line)
    prompts = read("p.jsonl", "\n".join(lines))
    bad = prompts.pop(position)
    assert f"p.jsonl, line {position + 1}: " in bad.error
    assert cause in bad.error
    assert [prompt.text for prompt in prompts] == TEXTS


def test_an_unquoted_comma_does_not_cut_a_prompt_short(read):
    assert "more cells" in read("p.csv", TABLE + "3,Well, hello\n")[-1].error


def test_prompt_field_settles_doubt(read):
    content = '{"question": "a", "text": "b", "My query": "c"}'
    with pytest.raises(InputError, match=r"line 1: .*text or question.*--prompt-field"):
        read("p.jsonl", content)
    assert read("p.jsonl", content, "question")[0].text == "a"
    assert read("p.jsonl", content, "my_query")[0].text == "c"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.txt", " \n", "empty"),
        ("p.json", "[]", "empty"),
        ("p.csv", "prompt\n", "empty"),
        ("p.csv", "a,b\n1,2\n", "line 1: no known header"),
        ("p.csv", 'prompt\na\n"b\nc\n', "line 3: broken quoting"),
        ("p.json", '["a",\n"b",\nc]', "line 3: invalid JSON"),
        ("p.json", '["a",\n"b"', "line 2: invalid JSON"),
        ("p.jsonl", '{"prompt": ""}', "line 1: prompt is empty"),
        ("p.txt", "Hi".encode("utf-16-le"), "no byte-order mark"),
        ("p.xlsx", b"PK\x03\x04", "spreadsheet"),
        ("p.gz", gzip.compress(b"Hello", mtime=0)[:-3], "damaged gzip"),
    ],
)
def test_unusable_files_say_why(read, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(name, content)


def test_bundled_prompts_are_many_distinct_and_interleaved():
    path = Path(specrl.envs.workload.__file__).with_name("prompts.jsonl")
    prompts = read_prompts(path)
    assert not any(prompt.error for prompt in prompts)
    assert len({prompt.text for prompt in prompts}) == len(prompts) >= 200
    categories = [json.loads(line)["category"] for line in path.read_text("utf-8").splitlines()]
    one_of_each = Counter(["chat", "code", "maths", "summary", "translation", "editing"])
    assert all(Counter(categories[start : start + 6]) == one_of_each for start in range(len(prompts) - 5))


@pytest.mark.parametrize("text", ["12+34=?", "¿Qué?", "°C", "→ ✓ ★ €", "# coding: cp1252 é"])
def test_symbols_in_utf_8_are_not_taken_for_another_encoding(read, text):
    assert read("p.txt", f"{text}\nWhat does that mean?\n")[0].text == text


def test_records_bodies_and_cells_carry_the_same_settings(read):
    given = {"min_p": 0.1, "min_tokens": 500, "stop_token_ids": [2, 7], "logit_bias": {"11": -5}}
    expected = given | {"stop_token_ids": (2, 7), "logit_bias": {11: -5.0}}
    records = [{"prompt": "a", **given}, batch("/v1/completions", prompt="a", **given)]
    table = "prompt,min_p,min_tokens,stop_token_ids,logit_bias\na,0.1,500,[2 7],{11: -5}\n"
    prompts = read("p.json", json.dumps(records)) + read("p.csv", table)
    assert [prompt.settings for prompt in prompts] == [expected] * 3


def test_a_question_follows_its_context(read):
    records = [{"question": "Who?", "context": context} for context in ("Al.", ["Al.", "Bo."], "")]
    texts = [prompt.text for prompt in read("p.json", json.dumps(records))]
    assert texts == ["Al.\n\nWho?", "Al.\n\nBo.\n\nWho?", "Who?"]


def test_a_row_of_totals_is_not_sent(read):
    assert "row of totals" in read("p.csv", "prompt,max_tokens\na,1\nb,2\nTotal,3\n")[-1].error
