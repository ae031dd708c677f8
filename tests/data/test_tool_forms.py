"""Each way of writing tools, calls and results gives the same row."""

import json
from dataclasses import replace

import datasets
import pytest

from tests.support.data import write_jsonl
from tests.support.runs import make_settings
from vlm_finetune.config.data import DataSettings
from vlm_finetune.data.index.reading import read_rows
from vlm_finetune.data.layouts import read_example
from vlm_finetune.data.row import BadRow, ImageReference, Text, ToolCall

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
FUNCTION = {"name": "weather", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
OSLO, ROME = ({"name": "weather", "arguments": {"city": city}} for city in ("Oslo", "Rome"))
CALLS = tuple(ToolCall("weather", json.dumps(each["arguments"])) for each in (OSLO, ROME))


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def around(*turns, **columns):
    return {"messages": [said("user", "Q"), *turns, said("assistant", "A")], "tools": TOOLS, **columns}


def sharegpt(*turns, **columns):
    pairs = [("human", "Q"), *turns, ("gpt", "A")]
    return {"conversations": [{"from": role, "value": value} for role, value in pairs], **columns}


def openai(call, number):
    return {"id": number, "type": "function", "function": call | {"arguments": json.dumps(call["arguments"])}}


def tagged(tag, *texts):
    return "\n".join(f"<{tag}>\n{text}\n</{tag}>" for text in texts)


def row_of(fields, for_training=True, **settings):
    return read_example(fields, DataSettings(**settings), for_training).row


def gist(row):
    return [(turn.role, turn.text, turn.calls) for turn in row.turns], row.tools and row.tools.listed


RESULTS = said("tool", "cold"), said("tool", "warm")
CALLING = said("assistant", None, tool_calls=[openai(OSLO, "a"), openai(ROME, "b")])
FORMS = {
    "OpenAI, results out of order": around(
        CALLING, said("tool", "warm", tool_call_id="b"), said("tool", "cold", tool_call_id="a")
    ),
    "transformers": around({"role": "assistant", "tool_calls": [{"function": OSLO}, {"function": ROME}]}, *RESULTS),
    "ms-swift": around(
        *(said("tool_call", json.dumps(each)) for each in (OSLO, ROME)),
        *(said("tool_response", each) for each in ("cold", "warm")),
        tools=json.dumps(TOOLS),
    ),
    "LLaMA-Factory": sharegpt(
        ("function_call", json.dumps([OSLO, ROME])),
        *(("observation", each) for each in ("cold", "warm")),
        tools=json.dumps([FUNCTION]),
    ),
    "Hermes": sharegpt(
        ("gpt", tagged("tool_call", json.dumps(OSLO), json.dumps(ROME))),
        ("tool", tagged("tool_response", "cold", "warm")),
        tools=[json.dumps(TOOLS[0])],
    ),
    "Anthropic": around(
        said(
            "assistant",
            [{"type": "tool_use", "id": city, "name": "weather", "input": {"city": city}} for city in ("Oslo", "Rome")],
        ),
        said(
            "user",
            [
                {"type": "tool_result", "tool_use_id": "Rome", "content": [{"type": "text", "text": "warm"}]},
                {"type": "tool_result", "tool_use_id": "Oslo", "content": "cold"},
            ],
        ),
        tools=[{"name": "weather", "input_schema": SCHEMA}],
    ),
}
EXPECTED = [
    ("user", "Q", ()),
    ("assistant", "", CALLS),
    ("tool", "cold", ()),
    ("tool", "warm", ()),
    ("assistant", "A", ()),
]


@pytest.mark.parametrize("form", FORMS)
def test_forms(form):
    reading = read_example(FORMS[form], DataSettings())
    assert (gist(reading.row), reading.ignored) == ((EXPECTED, TOOLS), ())


def test_openais_older_functions():
    turns = (
        said("assistant", None, function_call=openai(OSLO, "")["function"]),
        said("function", "cold", name="weather"),
    )
    row = row_of(around(*turns, tools=None, functions=[FUNCTION]))
    assert gist(row) == ([EXPECTED[0], ("assistant", "", CALLS[:1]), EXPECTED[2], EXPECTED[4]], TOOLS)


@pytest.mark.parametrize(
    "fields",
    [
        {"query": "Q", "answers": json.dumps([OSLO, ROME])},
        {"question": "Q", "tool_calls": [OSLO, ROME]},
        {"messages": [said("user", "Q")], "prediction": "", "predicted_calls": [OSLO, ROME]},
        {"prompt": [said("user", "Q")], "completion": [CALLING]},
    ],
)
def test_calls_in_a_column(fields):
    assert gist(row_of(fields | {"tools": TOOLS})) == (EXPECTED[:2], TOOLS)


def test_predicted_calls_are_no_reference_and_yield_to_an_answer():
    fields = {"question": "Q", "tools": TOOLS, "predicted_calls": [OSLO]}
    assert row_of(fields, for_training=False).answer is None
    assert gist(row_of(fields | {"answer": "A"}))[0] == [EXPECTED[0], EXPECTED[-1]]


def test_text_that_only_looks_like_calls_stays_text_without_tools():
    for answer in (json.dumps(OSLO), tagged("tool_call", json.dumps(OSLO))):
        assert row_of({"question": "Q", "answer": answer}).turns[-1].parts == (Text(answer),)


def test_the_tools_flag_is_for_rows_that_say_nothing():
    fields, flag = {"question": "Q", "answer": "A"}, json.dumps([FUNCTION])
    assert row_of(fields, tools=flag).tools.listed == TOOLS
    assert [row_of(fields | {"tools": none}, tools=flag).tools for none in ([], "[]")] == [None, None]
    assert row_of(fields | {"tools": TOOLS}, ignore_keys="tools").tools is None


def test_reasoning_images_and_flags_beside_calls():
    thought = "<think>Hm.</think>"
    turns = said("assistant", thought), said("tool_call", json.dumps(OSLO)), said("tool_response", "<image>")
    _, calling, result, _ = row_of(around(*turns, images=["a.png"])).turns
    assert (calling.text, calling.calls, result.parts) == (thought, CALLS[:1], (ImageReference("a.png"),))
    inline = row_of(sharegpt(("function_call", thought + json.dumps(OSLO)), ("observation", {"degrees": 3})))
    assert gist(inline)[0][1:3] == [("assistant", thought, CALLS[:1]), ("tool", '{"degrees": 3}', ())]
    assert not row_of(around(CALLING | {"weight": 0}, *RESULTS)).turns[1].trained


def test_a_null_that_the_tool_requires_is_kept():
    maybe = {"type": ["string", "null"]}
    place = {"type": "object", "properties": {"street": maybe}, "required": ["street"]}
    properties = {"unit": maybe, "near": {"type": "array", "items": {"$ref": "#/$defs/place"}}, "note": maybe}
    schema = {"type": "object", "properties": properties, "required": ["unit", "near"], "$defs": {"place": place}}
    call = {"name": "find", "arguments": {"unit": None, "near": [{"street": None}], "note": None}}
    record = around(
        said("assistant", "", tool_calls=[call]), RESULTS[0], tools=[{"name": "find", "parameters": schema}]
    )
    assert row_of(record).turns[1].calls[0].arguments == '{"unit": null, "near": [{"street": null}]}'


def test_arrows_nulls_are_no_arguments(tmp_path):
    other = {"name": "add", "parameters": {"type": "object", "properties": {"n": {"type": "integer"}}}}
    rows = [
        around(said("assistant", "", tool_calls=[call]), RESULTS[0], tools=[tool])
        for call, tool in ((OSLO, FUNCTION), ({"name": "add", "arguments": {"n": 1}}, other))
    ]
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "rows.parquet")
    read = [
        [replace(row, location="") for _, row in read_rows(str(path), None, make_settings("unused", path))]
        for path in (tmp_path / "rows.parquet", write_jsonl(tmp_path / "rows.jsonl", rows))
    ]
    assert read[0] == read[1]
    assert read[0][1].turns[1].calls == (ToolCall("add", '{"n": 1}'),)
    kept = row_of(around(said("tool_call", '{"name": "weather", "arguments": {"city": null}}'), RESULTS[0]))
    assert kept.turns[1].calls[0].arguments == '{"city": null}'


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (around(RESULTS[0]), "must follow the answer that calls"),
        (around(CALLING, said("tool", "cold", tool_call_id="a")), "ids a, b, and its results are for a"),
        (around(said("tool_call", '{"name": "weather", ')), "its tool_call is not valid JSON"),
        (around(said("tool_call", {"arguments": {}})), "has no name"),
        (around(said("tool_call", {"name": "weather", "city": "Oslo"})), "has city. Put them in"),
        (around(said("tool_call", OSLO | {"arguments": "{city"})), "arguments whose text is not valid JSON"),
        (around(said("tool_call", OSLO | {"arguments": [1]})), "must be a JSON object"),
        (around(said("tool_call", OSLO | {"name": "wether"})), "'wether', which is not among its tools"),
        (around(said("assistant", "Hm", loss=False), said("tool_call", OSLO)), "only one of them is marked"),
        (around(said("user", "Q", tool_calls=[OSLO])), "tool_calls where they have no meaning"),
        (around(tools=["hammer"]), "--ignore-keys tools"),
        (around(tools="hammer, saw"), "--ignore-keys tools"),
    ],
)
def test_bad_rows(fields, message):
    with pytest.raises(BadRow, match=message):
        row_of(fields)
