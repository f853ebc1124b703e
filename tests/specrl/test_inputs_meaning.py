"""A file means what it says: nothing in it is garbled, guessed at or dropped."""

import json

import openpyxl
import pytest

from specrl.engine.errors import InputError
from specrl.engine.requests import SamplingParams
from specrl.inputs.prompts import Prompt, read_prompts
from specrl.inputs.requests import prompts_or_bundled, to_request

USER = {"role": "user", "content": "Hi"}
SYSTEM = {"role": "system", "content": "Be brief."}
WESTERN = ["Résumé", "Ça va?", "What’s 2×3?", "½ + ¼ = ?", "£5?", "1+1"]


@pytest.fixture
def read(tmp_path):
    def write_and_read(content, name="p.json", encoding="utf-8"):
        text = content if isinstance(content, str) else json.dumps(content)
        (tmp_path / name).write_bytes(text.encode(encoding))
        return read_prompts(tmp_path / name)

    return write_and_read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_short_texts_of_symbols_are_read_rightly(read, caplog, encoding):
    for text in WESTERN + ["∑ x² = ?", "√7 ≈ ?"] * (encoding != "cp1252"):
        assert [prompt.text for prompt in read(text + "\r\n", "p.txt", encoding)] == [text]
    assert not caplog.text


@pytest.mark.parametrize("name", ["system", "system_prompt", "System message"])
@pytest.mark.parametrize("record", [{"prompt": "Hi"}, {"messages": [USER]}, {"messages": [SYSTEM, USER]}])
def test_a_system_field_opens_the_chat(read, name, record):
    assert read([record | {name: "Be brief."}])[0].messages == [SYSTEM, USER]


def test_what_stands_beside_a_list_holds_for_its_records(read):
    first, second = read({"system": "Be brief.", "seed": 1, "prompts": ["Hi", {"prompt": "Hi", "seed": 2}]})
    assert first.messages == second.messages == [SYSTEM, USER]
    assert (first.settings, second.settings) == ({"seed": 1}, {"seed": 2})


@pytest.mark.parametrize(
    ("record", "text"),
    [
        ({"prompt": "Translate:", "input": "Tag"}, "Translate:\n\nTag"),
        ({"turns": ["Who?"], "passage": "Al."}, "Al.\n\nWho?"),
        ({"instruction": "Sort.", "input": "b a", "context": "Letters."}, "Sort.\n\nb a\n\nLetters."),
        ({"prompt": "Translate:\nTag", "input": "Tag"}, "Translate:\nTag"),
        ({"prompt": "Spell a word.", "input": "a"}, "Spell a word.\n\na"),
    ],
)
def test_input_and_context_are_sent_once(read, record, text):
    assert read([record])[0].text == text


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"prompt": "Hi", "tools": [{"type": "function"}]}, "'tools' is not supported"),
        ({"prompt": "Hi", "n": 3}, "'n' is not supported"),
        ({"prompt": "Hi", "image": "a.png"}, "'image' is not supported"),
        ({"question": "Hi", "choices": ["a", "b"]}, "'choices' is not supported"),
        ({"instruction": "Hi", "history": [["a", "b"]]}, "'history' is not supported"),
        ({"prompt": "Hi", "sampling_params": {"seed": 1}}, "'sampling_params' is not supported"),
        ({"messages": [USER | {"images": ["a.png"]}]}, "Remove it from message 1"),
        ({"messages": [USER, {"role": "assistant", "tool_calls": [1]}, USER]}, "'tool_calls'"),
        ({"messages": [USER], "input": "Tag"}, "no place for"),
        ({"messages": [SYSTEM, USER], "system": "Ramble."}, "two different system messages"),
        ({"question": "Who?", "context": {"a": 1}}, "context must be text"),
        ({"prompt": ["Write", "Rewrite"]}, "turns or separate prompts"),
        ({"prompt": "Hi", "max_tokens": 5, "output_tokens_count": 9}, "one setting"),
        ({"body": {"messages": [USER], "add_generation_prompt": False}}, "Remove it from the body"),
        ({"body": {"messages": [USER]}, "max_tokens": 5}, "outside the request's body"),
    ],
)
def test_a_field_that_would_change_the_answer_makes_its_record_bad(read, record, cause):
    good, bad = read([{"prompt": "Hi"}, record])
    assert good.text == "Hi" and cause in bad.error


def test_values_that_ask_for_nothing_pass(read):
    assert read([{"prompt": "Hi", "n": 1, "tools": [], "system": "", "image": None}])[0].text == "Hi"
    assert read("prompt,n,tools,echo\nHi,1,[],FALSE\n", "p.csv")[0].text == "Hi"


def test_raw_is_refused_for_a_chat():
    error = to_request(Prompt(None, [SYSTEM, USER], line=1, raw=True), None, SamplingParams())
    assert isinstance(error, InputError) and "Leave out --raw" in str(error)


def test_a_wanted_length_sets_max_tokens(read):
    assert read([{"prompt": "Hi", "output_tokens_count": 9}])[0].settings == {"max_tokens": 9}


def test_unused_fields_are_named_once(read, caplog):
    records = [{"turns": ["a", "b"], "Answer": "c", "seed": 1}, {"messages": [USER | {"toxic": False}]}]
    read(records * 3)
    (message,) = caplog.messages
    assert message.endswith("not used: 'turns after the first', 'Answer', 'toxic'.")


@pytest.mark.parametrize(
    "lines",
    [
        ["Text|Image: which is better?", "Name three rivers."],
        ["question,answer: what is the difference?", "Hello, who are you?"],
        ["Text,Image", "Well, which?"],
        ["Name a bird.", "prompt;reply", "Name a fish."],
        ["question,answer"],
    ],
)
def test_a_line_that_looks_like_a_header_stays_a_prompt(read, lines):
    assert [prompt.text for prompt in read("\n".join(lines), "p.txt")] == lines


@pytest.mark.parametrize("text", ["Text|Image: which?\nCats|dogs?\n", "Name a bird.\ntext,image\na,b\n"])
def test_a_text_file_that_could_be_a_table_is_refused(read, text):
    with pytest.raises(InputError, match=r"header or a prompt.*\.csv"):
        read(text, "p.txt")


def test_a_prompt_in_a_table_is_not_taken_for_its_header(read):
    lines = ["Name a bird.", "Text|Image: which is better?", "Name a fish."]
    assert [prompt.text for prompt in read("\n".join(["prompt", *lines]), "p.csv")] == lines


def test_several_sheets_of_data_need_a_choice(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "p.xlsx"
    for name in ("Monday", "Tuesday"):
        sheet = book.create_sheet(name)
        sheet.append(["prompt"])
        sheet.append([f"Is it {name}?"])
    book.save(path)
    with pytest.raises(InputError, match=r"'Monday', 'Tuesday'. Choose one with --sheet"):
        read_prompts(path)
    with pytest.raises(InputError, match="no sheet 'Friday'"):
        read_prompts(path, sheet="Friday")
    assert [prompt.text for prompt in read_prompts(path, sheet="tuesday")] == ["Is it Tuesday?"]


def test_a_sheet_needs_a_workbook(tmp_path):
    (tmp_path / "p.txt").write_text("Hi")
    for path in (tmp_path / "p.txt", None):
        with pytest.raises(InputError, match="--sheet"):
            prompts_or_bundled(path, None, "Monday")
