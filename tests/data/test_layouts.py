import base64

import pytest

from tests.support.data import write_jsonl
from vlm_finetune import UserError

SIMPLE = ["user: {a}Q", "assistant: A"]
RICH = ["system: S", "user: {a}Q", "assistant: A", "user: {b}Q2", "assistant: A2"]
BOTH = ["a.png", "b.png"]
PICTURE = {"type": "image"}


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def text(words):
    return {"type": "text", "text": words}


def url(address):
    return {"type": "image_url", "image_url": {"url": address}}


def chat(first, second, **answer):
    return [
        said("system", "S"),
        said("user", first),
        said("assistant", "A", **answer),
        said("user", second),
        said("assistant", "A2"),
    ]


def shared(*pairs):
    return [{"from": speaker, "value": value} for speaker, value in pairs]


def arrow(kind, words=None, index=None):
    return {"type": kind, "text": words, "index": index}


LAYOUTS = {
    "plain": ({"image": "a.png", "question": "Q", "answer": "A"}, SIMPLE),
    "other spellings": ({" Image Path": "a.png", "PROMPT": "Q", "Response ": "A", "id": 3}, SIMPLE),
    "unknown image column": ({"scan": "a.png", "question": "Q", "answer": "A"}, SIMPLE),
    "roboflow": ({"image": "a.png", "prefix": "Q", "suffix": "A"}, SIMPLE),
    "trl": ({"messages": chat([PICTURE, text("Q")], [PICTURE, text("Q2")]), "images": BOTH}, RICH),
    "trl without places": ({"messages": [said("user", "Q"), said("assistant", "A")], "image": "a.png"}, SIMPLE),
    "arrow's keys": (
        {
            "messages": chat(
                [arrow("image", index=1), arrow("text", "Q")], [arrow("image", index=0), arrow("text", "Q2")]
            ),
            "images": BOTH[::-1],
        },
        RICH,
    ),
    "images in parts": (
        {"messages": chat([PICTURE | {"image": "a.png"}, text("Q")], [url("b.png"), text("Q2")])},
        RICH,
    ),
    "tags beside parts": (
        {"messages": chat([url("a.png"), text("<IMG_CONTEXT>\nQ")], [url("b.png"), text("<image>Q2")])},
        RICH,
    ),
    "llama-factory": ({"messages": chat("<image>Q", "<image>Q2"), "images": BOTH}, RICH),
    "qwen-vl": ({"messages": chat("<img>a.png</img>\nQ", "<img>b.png</img>Q2")}, RICH),
    "sharegpt": (
        {
            "system": "S",
            "image": BOTH,
            "conversations": shared(("human", "<image>\nQ"), ("gpt", "A"), ("Human", "<image>\nQ2"), ("gpt", "A2")),
        },
        RICH,
    ),
    "llava, tag last": (
        {"image": "a.png", "conversations": shared(("human", "Q\n<image>"), ("gpt", "A"))},
        ["user: Q{a}", "assistant: A"],
    ),
    "swift": (
        {"system": "S", "history": [["<image>Q", "A"]], "query": "<image>Q2", "response": "A2", "images": BOTH},
        RICH,
    ),
    "pairs": ({"conversation": [{"human": "Q", "assistant": "A"}], "images": ["a.png"]}, SIMPLE),
    "cauldron": (
        {"images": BOTH, "texts": [{"user": "Q", "assistant": "A", "source": "x"}, {"user": "Q2", "assistant": "A2"}]},
        ["user: {a}{b}Q", "assistant: A", "user: Q2", "assistant: A2"],
    ),
    "prompt and completion": (
        {"prompt": chat("<image>Q", "<image>Q2")[:-1], "completion": [said("assistant", "A2")], "images": BOTH},
        [*RICH[:2], "(assistant): A", *RICH[3:]],
    ),
    "weight": (
        {"messages": chat("Q", "Q2", weight=0)},
        ["system: S", "user: Q", "(assistant): A", "user: Q2", "assistant: A2"],
    ),
    "loss": (
        {"messages": chat("Q", "Q2", loss=False)},
        ["system: S", "user: Q", "(assistant): A", "user: Q2", "assistant: A2"],
    ),
    "alpaca": ({"instruction": "Q", "input": "I", "output": "A"}, ["user: Q\nI", "assistant: A"]),
    "alpaca without input": ({"instruction": "Q", "input": "", "output": "A", "image": "a.png"}, SIMPLE),
    "plain text": ({"text": "Once <image> upon", "id": 1}, ["document: Once <image> upon"]),
    "messages as a string": ({"messages": "[INST] Once"}, ["document: [INST] Once"]),
    "only an image": (
        {"image": "a.png", "conversations": shared(("human", "<image>\n"), ("gpt", "A"))},
        ["user: {a}", "assistant: A"],
    ),
    "a post and its author": ({"user": "bob", "text": "T"}, ["document: T"]),
    "a wiki link": ({"messages": "[[Once]] upon"}, ["document: [[Once]] upon"]),
    "turns as json text": ({"messages": '[{"role": "user", "content": "Q"}]', "images": '["a.png"]'}, SIMPLE[:1]),
    "user and assistant": ({"user": "Q", "assistant": "A", "image": "a.png"}, SIMPLE),
    "classification": ({"text": "Q", "label": "A"}, ["user: Q", "assistant: A"]),
    "several annotators": ({"image": "a.png", "question": "Q", "answers": ["B", "A", "A"]}, SIMPLE),
    "an empty answer is not filled": ({"question": "Q", "answer": "", "label": "7"}, ["user: Q"]),
    "a patient's history": ({"image": "a.png", "question": "Q", "answer": "A", "history": "cough"}, SIMPLE),
    "json answer": (
        {"question": "Q", "answer": {"é": [1, None, True]}},
        ["user: Q", 'assistant: {"é": [1, null, true]}'],
    ),
    "json content": (
        {"messages": [said("user", "Q"), said("assistant", [{"type": "cat"}])]},
        ["user: Q", 'assistant: [{"type": "cat"}]'],
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout(name, folder, read):
    row, expected = LAYOUTS[name]
    assert read(write_jsonl(folder / "rows.jsonl", [row])) == [expected]


def test_layouts_mix_in_one_file_with_text_only_rows_first(folder, read):
    rows, expected = zip(*reversed(LAYOUTS.values()), strict=True)
    assert read(write_jsonl(folder / "rows.jsonl", rows)) == list(expected)


def test_data_uri(folder, read):
    address = "data:image/png;base64," + base64.b64encode((folder / "a.png").read_bytes()).decode()
    row = {"messages": [said("user", [url(address), text("Q")]), said("assistant", "A")]}
    assert read(write_jsonl(folder / "rows.jsonl", [row])) == [SIMPLE]


@pytest.mark.parametrize(
    ("row", "settings", "expected"),
    [
        ({"image": "a.png", "text": "A"}, {"prompt": "Q"}, [SIMPLE]),
        ({"image": "a.png", "caption": "A", "label": 3}, {"prompt": "Q"}, [SIMPLE]),
        ({"image": "a.png", "text": "A"}, {"prompt": "Q", "prompt_first": True}, [["user: Q{a}", "assistant: A"]]),
        ({"image": "a.png", "question": "Q", "answer": "A"}, {"prompt": "unused"}, [SIMPLE]),
        ({"image": "a.png", "messages": [said("user", [PICTURE]), said("assistant", "A")]}, {"prompt": "Q"}, [SIMPLE]),
        (
            {"image": "b.png", "x": "a.png", "y": "Q", "z": "A", "answer": "no"},
            {"image_column": "X", "question_column": "y", "answer_column": "z"},
            [SIMPLE],
        ),
        ({"x": "a.png", "y": "b.png", "question": "Q"}, {"image_column": "y,x"}, [["user: {b}{a}Q"]]),
        ({"url": "http://localhost/x.png", "text": "T"}, {"image_column": ""}, [["document: T"]]),
        (
            {"messages": chat("x", "y"), "image": "a.png", "question": "Q", "answer": "A"},
            {"layout": "columns"},
            [SIMPLE],
        ),
        (
            LAYOUTS["cauldron"][0],
            {"one_row_per_question": True},
            [["user: {a}{b}Q", "assistant: A"], ["user: {a}{b}Q2", "assistant: A2"]],
        ),
    ],
)
def test_settings(row, settings, expected, folder, read):
    assert read(write_jsonl(folder / "rows.jsonl", [row]), **settings) == expected


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": chat("<image>Q", "Q2"), "images": BOTH}, "2 images, and its text has 1 image tag"),
        ({"question": "<image>Q", "answer": "A"}, "0 images, and its text has 1 image tag"),
        ({"image": "a.png", "question": "Q", "answer": "See <image>"}, "an answer contains the image tag <image>"),
        ({"image": "a.png", "text": "A"}, "no question.*--prompt"),
        ({"image": "a.png", "conversations": shared(("human", None), ("gpt", "A"))}, "no question"),
        ({"foo": "x", "bar": "y"}, r"columns \(foo, bar\) are no known layout"),
        ({"x": "a.png", "y": "b.png", "question": "Q"}, "x, y all contain images"),
        ({"question": "Q", "Answer": "A", "answer": "B"}, "have the same name"),
        ({"messages": [said("user", "Q"), said("tool", "A")]}, "role 'tool'"),
        ({"messages": chat("Q", "Q2", tool_calls=[{}])}, "tool call"),
        ({"messages": chat("Q", "Q2", loss_scale=2)}, "loss_scale of 2"),
        ({"messages": chat("Q", "Q2"), "audios": ["x.mp3"]}, "it has audios"),
        ({"messages": [said("assistant", "A")]}, "no user turn"),
        ({"question": "Q", "answer": "\ud83d"}, "half of a character"),
        ({"image": "data:image/png;base64,AAAA", "question": "Q"}, "not an image"),
        ({"image": "s3://bucket/a.png", "question": "Q"}, "only http and https"),
    ],
)
def test_a_bad_row_is_named_with_its_cause(row, message, folder, read):
    with pytest.raises(UserError, match=rf"rows\.jsonl:2: .*{message}"):
        read(write_jsonl(folder / "rows.jsonl", [LAYOUTS["plain"][0], row]))
