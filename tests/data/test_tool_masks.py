"""Calls are trained and results are context, in each published template, on seeded random chats."""

import json
import random
import re
from dataclasses import replace

import numpy as np
import pytest

from tests.support.families import real_template
from tests.support.templates import NAMES, encoder_of
from vlm_finetune.commands.export.template import serving_template
from vlm_finetune.data.encoding.tool_calls import syntax_of, with_calls
from vlm_finetune.data.encoding.truncation import fit
from vlm_finetune.data.row import BadRow, Generation, Reasoning, Row, ToolCall, Turn

KINDS = {"text": "string", "count": "integer", "flag": "boolean", "items": "array", "nested": "object"}
VALUES = {
    "text": ["7", "true", "two words", "caf\u00e9, {a: b}", "x = [1]"],
    "count": [0, -3, 41],
    "flag": [True, False],
    "items": [[], [1, "a"], [None, 2.5]],
    "nested": [{"a": {"b": [True]}}, {"c": "d:e"}],
}
PARAMETERS = {"type": "object", "properties": {key: {"type": kind, "description": "."} for key, kind in KINDS.items()}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "offered", "parameters": PARAMETERS}}
    for name in ("find", "look_up")
]
PUBLISHED = [name for name in NAMES if not name.endswith("_training")]
PARSED = [
    *(
        "qwen2_5",
        "qwen3",
        "qwen3_vl",
        "qwen3_5_think",
        "qwen3_coder_v2",
        "llama3_1",
        "gemma4",
        "gemma4_v2",
        "gemma4_v5",
    ),
    *("glm4moe", "glm5", "gptoss", "mistral_medium_3_5", "lfm2_2_5_vl", "nemotron_3_nano", "olmo3_instruct"),
]
FIND = ToolCall("find", '{"text": "Oslo"}')
EXCHANGE = Row(
    "here", (Turn.of("user", "Q"), Turn.of("assistant", FIND), Turn.of("tool", "R"), Turn.of("assistant", "A"))
).with_tools(json.dumps(TOOLS))


def random_call(rng, **own):
    arguments = {key: rng.choice(VALUES[key]) for key in rng.sample(list(VALUES), rng.randint(0, 3))}
    return ToolCall(rng.choice(TOOLS)["function"]["name"], json.dumps(arguments | own, ensure_ascii=False))


def random_chat(seed):
    """Each piece has a word of its own, which says whether it is to be trained."""
    rng, turns, words = random.Random(seed), [], []
    is_rich = seed % 3 > 0  # with what only some templates can show

    def word(trained):
        words.append(f"{'taught' if trained else 'given'}{len(words)}x")
        return words[-1]

    def answer(calls, has_text, may_reason):
        trained = rng.random() < 0.8
        parts = [Reasoning(word(True))] if trained and may_reason and is_rich and rng.random() < 0.3 else []
        parts += [word(trained)] if has_text else []
        parts += [random_call(rng, text=word(trained)) for _ in range(calls)]
        turns.append(Turn.of("assistant", *parts, trained=trained))

    if rng.random() < 0.5:
        turns.append(Turn.of("system", word(False)))
    for is_last in [False] * rng.randint(0, 1) + [True]:
        turns.append(Turn.of("user", word(False)))
        for _ in range(rng.randint(is_last, 2)):
            answer(calls := 1 + is_rich * rng.randint(0, 1), is_rich and rng.random() < 0.3, is_last)
            turns += [Turn.of("tool", rng.choice(["{}", ' {{"a": "{}"}}\n']).format(word(False))) for _ in range(calls)]
        ends_in_call = is_last and rng.random() < 0.4
        answer(int(ends_in_call), not ends_in_call, is_last)
    return Row("here", tuple(turns)).with_tools(json.dumps(TOOLS)), words


def read_reply(chat, row, text):
    return with_calls(chat, row, Generation([], text, True))


def taught(encoder, encoded):
    edges = np.flatnonzero(np.diff(encoded.supervised, prepend=False, append=False)).reshape(-1, 2)
    return [encoder.spec.tokenizer.decode(encoded.input_ids[start:end]) for start, end in edges]


@pytest.mark.parametrize("name", PUBLISHED)
def test_each_word_is_trained_or_context_as_its_turn_says_or_the_row_is_refused(name):
    encoder, accepted = encoder_of(name), 0
    for seed in range(15 if name in PARSED else 2):
        row, words = random_chat(seed)
        try:
            encoded = encoder.encode(row)
        except BadRow as problem:
            assert "chat template" in str(problem)
            continue
        accepted += 1
        spans = taught(encoder, encoded)
        assert all(word in encoded.text for word in [*words, "offered"])
        assert sorted(re.findall(r"(?:taught|given)\d+x|offered", "".join(spans))) == sorted(
            word for word in words if word.startswith("taught")
        )
        assert all(span.endswith(tuple(encoder.chat.stop_tokens(False))) for span in spans)
        if row.turns[-1].trained:
            prompt = encoder.encode_prompt(row).input_ids
            assert encoded.input_ids[: len(prompt)].tolist() == prompt.tolist()
            assert encoded.supervised[len(prompt)]
            follows_own_text = name.startswith("gemma4") and any(turn.calls and turn.text for turn in row.turns)
            assert follows_own_text or not encoded.supervised[len(prompt) - 1]
    assert accepted >= 5 * (name in PARSED)


@pytest.mark.parametrize("name", PARSED)
def test_what_is_trained_parses_back_to_the_calls(name):
    encoder, rng = encoder_of(name), random.Random(0)
    most = 1 if name in ("llama3_1", "gptoss") else 3
    for _ in range(25):
        calls = [random_call(rng) for _ in range(rng.randint(1, most))]
        row = replace(EXCHANGE, turns=(EXCHANGE.turns[0], Turn.of("assistant", *calls)))
        reply = read_reply(encoder.chat, row, encoder.chat.written(row.turns[-1]).strip())
        assert (reply.text, [call.as_json() for call in reply.calls]) == ("", [call.as_json() for call in calls])
    said = read_reply(encoder.chat, row, encoder.chat.written(Turn.of("assistant", "Hello {there}")).strip())
    assert (said.text, said.calls) == ("Hello {there}", ())
    assert not read_reply(encoder.chat, row, encoder.chat.written(Turn.of("assistant", FIND)).partition("slo")[0]).calls


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_vl", "llama3_1", "qwen3_coder", "mistral_medium_3_5"])
def test_tokens_are_stock_and_the_mask_is_that_of_trls_generation_markers(name):
    encoder = encoder_of(name)
    call = {"type": "function", "function": {"name": "find", "arguments": {"text": "Oslo"}}}
    messages = [
        *({"role": "user", "content": "Q"}, {"role": "assistant", "content": "", "tool_calls": [call]}),
        *({"role": "tool", "content": "R"}, {"role": "assistant", "content": "A"}),
    ]
    tokenizer, encoded = encoder.spec.tokenizer, encoder.encode(EXCHANGE)
    assert encoded.input_ids.tolist() == tokenizer.apply_chat_template(messages, TOOLS)["input_ids"]
    marked = tokenizer.apply_chat_template(
        messages, TOOLS, chat_template=real_template(f"{name}_training"), return_assistant_tokens_mask=True
    )
    theirs = replace(
        encoded, input_ids=np.array(marked["input_ids"]), supervised=np.array(marked["assistant_masks"]) > 0
    )
    assert taught(encoder, encoded) == [span.strip() for span in taught(encoder, theirs)]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gemma4_v5", ['<|tool_call>call:find{text:<|"|>Oslo<|"|>}<tool_call|><|tool_response>', "A<turn|>"]),
        (
            "glm5",
            ["<tool_call>find<arg_key>text</arg_key><arg_value>Oslo</arg_value></tool_call><|observation|>", "A</s>"],
        ),
        (
            "gptoss",
            [
                ' to=functions.find<|channel|>commentary json<|message|>{"text": "Oslo"}<|call|>',
                "<|channel|>final<|message|>A<|return|>",
            ],
        ),
    ],
)
def test_a_call_ends_in_a_token_of_its_own(name, expected):
    encoder = encoder_of(name)
    assert taught(encoder, encoder.encode(EXCHANGE)) == expected
    assert taught(encoder, encoder.encode(replace(EXCHANGE, turns=EXCHANGE.turns[:2]))) == expected[:1]


@pytest.mark.parametrize(
    ("name", "answer", "message"),
    [
        *((name, [FIND], f"template of {name} has no place for tools") for name in ("smolvlm", "qwen2_5_vl", "gemma3")),
        ("gptoss", [FIND, ToolCall("look_up", "{}")], "gptoss leaves out its call of 'look_up'"),
        ("llama3_1", ["Let me see.", FIND], "llama3_1 leaves out the text beside a call"),
        ("llama3_1", [FIND, FIND], "only supports single tool-calls"),
        ("qwen2_5", [Reasoning("Hm."), FIND], "no place for reasoning_content"),
        ("qwen2_5", [ToolCall("find", '{"text": "<|im_end|>"}')], "which ends a turn"),
    ],
)
def test_what_a_template_would_lose_is_refused(name, answer, message):
    with pytest.raises(BadRow, match=message):
        encoder_of(name).encode(replace(EXCHANGE, turns=(EXCHANGE.turns[0], Turn.of("assistant", *answer))))


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gemma4_v5", "qwen2_5"])
def test_inline_reasoning_before_a_call_is_trained(name):
    row = replace(EXCHANGE, turns=(EXCHANGE.turns[0], Turn.of("assistant", "<think>\nHm.\n</think>\n", FIND)))
    (span,) = taught(encoder := encoder_of(name), encoder.encode(row))
    assert span.index("Hm.") < span.index("Oslo")
    assert span.count("</think>") == (name != "gemma4_v5")


@pytest.mark.parametrize("name", PARSED)
def test_an_export_gives_the_same_prompt_for_tools(name):
    encoder = encoder_of(name)
    template = serving_template(real_template(name), encoder.chat, None, False)
    served = encoder.spec.tokenizer.apply_chat_template(
        [{"role": "user", "content": "Q"}], TOOLS, chat_template=template, add_generation_prompt=True, tokenize=False
    )
    assert served == encoder.encode_prompt(replace(EXCHANGE, turns=EXCHANGE.turns[:1])).text


def test_a_syntax_that_is_not_known_is_named(capsys):
    assert syntax_of(encoder_of("muse_spark").chat) is None
    assert "cannot be parsed" in " ".join(capsys.readouterr().err.split())


def test_a_huge_result_is_cut_to_the_tokens_of_the_whole_row():
    encoder, turns = encoder_of("qwen2_5"), list(EXCHANGE.turns)
    turns[2] = Turn.of("tool", "red " * 60_000)
    fitted = fit(row := replace(EXCHANGE, turns=(*turns, *turns[1:2], Turn.of("tool", "R"))), encoder, 2000, True)
    assert fitted.row != row
    assert fitted.encoded.input_ids.tolist() == encoder.encode(row).input_ids[:2000].tolist()
