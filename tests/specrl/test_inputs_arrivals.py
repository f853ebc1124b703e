import json

import pytest

from specrl.engine.errors import InputError
from specrl.inputs import limits
from specrl.inputs.arrivals import Arrival, read_arrivals
from specrl.inputs.columns import Columns

AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
OWN = "time_s,prompt_tokens,output_tokens\n"
EXPECTED = [Arrival(0.0, 1200, 30), Arrival(1.5, 45, 2000)]


@pytest.fixture
def read(tmp_path):
    def write_and_read(content, name="trace.csv", **flags):
        path = tmp_path / name
        path.write_text(content, encoding="utf-8")
        return read_arrivals(path, Columns(**flags))

    return write_and_read


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("2023-11-16 12:59:59.0000000", "2023-11-16 13:00:00.5000000"),
        ("2023-11-16T12:59:59Z", "2023-11-16T14:00:00.5+01:00"),
        ("2023/11/16 12:59:59 UTC", "2023/11/16 13:00:00.5 UTC"),
        ("2023-11-16 12:59:59.0000000 PM", "2023-11-16 01:00:00.5000000 PM"),
        ("11/16/23 11:59:59 PM", "11/17/23 12:00:00.5 AM"),
        ("30/11/2023 23:59:59", "01/12/2023 00:00:00.5"),
        ("01/02/2023 10:00:00", "01/02/2023 10:00:01.5"),
        ("01.02.2023 23:59:59", "02.02.2023 00:00:00,5"),
        ("Thu, 16 Nov 2023 12:59:59", "November 16th, 2023 at 1:00:00.5 pm"),
        ("2023/01/02 23:59:59", "2023/01/03_00:00:00.5"),
        ("2023/11/16 12:59:59 UTC", "2023/11/16 14:00:00.5 GMT+01:00"),
        ("14/Nov/2023:12:59:59", "Tues 14 November 2023 13:00:00.5 PM"),
        ("1700000000.25", "1700000001.75"),
        ("1700000000250", "1700000001750"),
    ],
)
def test_time_spellings(read, first, second):
    assert read(f'{AZURE}"{first}",1200,30\n"{second}",45,2000\n') == EXPECTED


@pytest.mark.parametrize(
    "content",
    [
        OWN + "11.5,45,2000\n10,1200.0,30\n",
        OWN + '0,"1,200",30\n1.5,45,"2,000"\n',
        "Monday's trace;;\n\nTime (s);Prompt tokens;Output tokens\r\n0;1.200;30\r\n;;\r\n1,5;45;2.000\r\n",
        "Timestamp (ms)\tinput_tokens\toutput_tokens\n0\t1\u00a0200\t30\n1500\t45\t2000\n",
        "timestamp,input_length,output_length,hash_ids\n0,1200,30,[0]\n1500,45,2000,[1]\n",
        "arrived_at,num_prefill_tokens,num_decode_tokens\n0.0,1200,30\n1.5,45,2000\n",
    ],
)
def test_spreadsheet_variants(read, content):
    assert read(content) == EXPECTED


def test_spreadsheet_day_numbers(read):
    assert read(AZURE + "45246.5,1,1\n45246.75,1,1\n")[-1].time == 6 * 3600


def test_mooncake_is_in_milliseconds_and_ties_keep_their_order(read):
    rows = [
        {"timestamp": 500, "input_length": length, "output_length": 1, "hash_ids": [0]} for length in (9, 3)
    ]
    rows.append({"timestamp": 250, "input_length": 5, "output_length": 1, "slo_ttft": 2, "slo_tpot_ms": 50})
    expected = [Arrival(0.0, 5, 1, 2.0, 0.05), Arrival(0.25, 9, 1), Arrival(0.25, 3, 1)]
    assert read("\n".join(map(json.dumps, rows)), "trace.jsonl") == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (AZURE + "01/02/2023 10:00,1,1\n02/02/2023 10:00,1,1\n", "line 3: .*day or the month first"),
        (AZURE + "13/02/2023 10:00,1,1\n02/13/2023 10:00,1,1\n", "line 3: .*swaps"),
        (AZURE + "2023-02-01 10:00Z,1,1\n2023-02-01 10:00,1,1\n", "line 3: .*time zone"),
        (AZURE + "2023/02/01 10:00 CST,1,1\n", "line 2: .*not a date and time"),
        (AZURE + "10:00:01,1,1\n", "line 2: .*not a date and time"),
        (AZURE + "15:46.7,1,1\n", "line 2: .*lost its date"),
        (AZURE + "2023-02-01 10:00,1,1\nTotal,1,1\n", "line 3: 'Total'"),
        ("timestamp,prompt_tokens,output_tokens\n0,1,1\n", "seconds or milliseconds"),
        ("time;prompt_tokens;output_tokens\n0;1;1\n1.250;1;1\n", "line 3: .*could be 1.25 or 1250"),
        (OWN + "0,2.000,1\n", "line 2: .*could be 2 or 2000"),
        (OWN + "nan,1,1\n1,1,1\n", "line 2: time_s must be a number"),
        (OWN + "0,1.5,1\n", "line 2: prompt_tokens must be a whole number"),
        (OWN + "0,1,-1\n", "line 2: token counts must be from 0"),
        (OWN + "0,1\n1,1,1\n", "line 2: .*output"),
        ("time,prompt_tokens\n0,1\n", "no output length"),
    ],
)
def test_doubtful_traces_name_the_line_and_the_cause(read, content, message):
    with pytest.raises(InputError, match=f"trace.csv.*{message}"):
        read(content)


@pytest.mark.parametrize(
    ("names", "last", "flags", "span"),
    [
        ("timestamp,input_length,output_length", 600.125, {}, 600.125),
        ("timestamp,input_length,output_length,hash_ids", 600, {}, 0.6),
        ("timestamp,input_length,output_length,hash_ids,chat_id", 600, {}, 600),
        ("timestamp,input_length,output_length,hash_ids", 600, {"time_unit": "s"}, 600),
        ("timestamp_ms,input_length,output_length", 600.5, {}, 0.6005),
        ("time,input_length,output_length", 600, {"time_unit": "ms"}, 0.6),
        ("sent_ms,input_length,output_length", 600, {"time_column": "sent_ms"}, 0.6),
    ],
)
def test_the_unit_comes_from_the_flag_the_name_or_the_format(read, names, last, flags, span):
    rest = ",4" * names.count(",")
    assert read(f"{names}\n0{rest}\n{last}{rest}\n", **flags)[-1].time == span


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("time,prompt_tokens,output_tokens\n0,1,1\n1.5,1,1\n", {}, "no unit.*--time-unit"),
        ("arrived_at,prompt_tokens,output_tokens\n0,1,1\n", {}, "no unit.*--time-unit"),
        ("timestamp,input_length,output_length\n0,1,1\n600,1,1\n", {}, "no unit.*--time-unit"),
        (OWN + "0,1,1\n", {"time_unit": "ms"}, "in s by its name"),
        (OWN + "0,1,1\n", {"time_unit": "hours"}, "--time-unit takes"),
        (AZURE + "2023-02-01 10:00,1,1\n", {"time_unit": "s"}, "holds dates"),
        (OWN + "0,1,1\n", {"input_column": "size"}, "no prompt length.*--input-column"),
        (OWN + "0,1,1\n", {"input_column": "output_tokens"}, "cannot also be"),
        ("arrival," + OWN + "0,0,1,1\n", {}, "Choose one with --time-column"),
    ],
)
def test_an_unsettled_column_or_unit_names_its_flag(read, content, flags, message):
    with pytest.raises(InputError, match=message):
        read(content, **flags)


def test_unused_columns_are_named_once(read, caplog):
    read("Model,slo_ttft," + OWN + "a,1,0,1,1\n" * 3)
    assert [message.split(": ", 1)[1] for message in caplog.messages] == ["not used: 'Model'."]


def test_failed_requests_keep_their_place_with_one_token(read, caplog):
    trace = read("Timestamp,Request tokens,Response tokens\n10,300,25\n30,700,0\n70,0,0\n")
    assert trace == [Arrival(0, 300, 25), Arrival(20, 700, 1), Arrival(60, 1, 1)]
    assert "line 3: 2 of 3 requests have 0 tokens" in caplog.text


@pytest.mark.parametrize("count", [100, 101, 190, 191, 350])
def test_a_trace_with_too_many_rows_gives_its_earliest(read, monkeypatch, caplog, count):
    monkeypatch.setattr(limits, "MAX_RECORDS", 100)
    monkeypatch.setattr(limits, "KEPT_ROWS", 10)
    trace = read(OWN + "".join(f"{time},{time + 1},1\n" for time in reversed(range(count))))
    assert trace == [Arrival(time, time + 1, 1) for time in range(10 if count > 100 else count)]
    assert ("only its earliest 10" in caplog.text) == (count > 100)
