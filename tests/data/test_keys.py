"""Every key is used or listed, and one that changes what is trained is honoured or refused."""

import json
import re
import shlex

import pytest

from tests.data.test_layouts import BOTH, chat, said, text
from tests.support.data import draw, write_jsonl
from tests.support.families import BUILDERS
from tests.support.runs import make_settings, run_here, train_flags
from vlm_finetune import FinetuneDataModule, UserError
from vlm_finetune.commands.check.boxes import box_warnings
from vlm_finetune.data.index.reading import read_rows
from vlm_finetune.data.splits import load_split, load_splits

PLAIN = {"image": "a.png", "question": "Q", "answer": "A"}
CHAT = {"image": "a.png", "messages": [said("user", "Q"), said("assistant", "A")]}
COLOURS = ["red", "green", "blue"]


@pytest.fixture
def module(tiny_model, folder):
    def module(rows, model=tiny_model, **values):
        return FinetuneDataModule(make_settings(model, write_jsonl(folder / "a.jsonl", rows), **values))

    return module


def answered(*content, **keys):
    return CHAT | {"messages": [said("user", "Q"), said("assistant", list(content) or "A", **keys)]}


@pytest.mark.parametrize(
    "flag", [{"loss_weight": 0.0}, {"train": False}, {"Training": "false"}, {"step_loss_mask": 0}, {"masked": True}]
)
def test_a_loss_flag_in_any_spelling(flag, folder, read):
    (row,) = read(write_jsonl(folder / "a.jsonl", [{"messages": chat("Q", "Q2", **flag)}]))
    assert row[2:] == ["(assistant): A", "user: Q2", "assistant: A2"]


@pytest.mark.parametrize(
    ("key", "row"),
    [
        ("rejected_response", CHAT | {"rejected_response": "B"}),
        ("rejected", PLAIN | {"rejected": "B"}),
        ("label", CHAT | {"label": False}),
        ("label", CHAT | {"label": 0}),
        ("kto_tag", PLAIN | {"kto_tag": 0}),
        ("tools", CHAT | {"tools": '[{"name": "look"}]'}),
        ("sample_weight", PLAIN | {"sample_weight": 0.5}),
        ("weight", CHAT | {"weight": 0}),
        ("context", PLAIN | {"context": "C"}),
        ("options", PLAIN | {"options": {"temperature": 0}}),
        ("loss_weight", answered(loss_weight=0.5)),
        ("train_detail", answered(train_detail=[{"begin_offset": 0, "train": False}])),
        ("loss", answered(text("A") | {"loss": False})),
        ("train", CHAT | {"messages": [said("user", "Q", train=True), said("assistant", "A")]}),
        ("reasoning_content", answered(reasoning_content="R")),
        ("thinking", answered({"type": "thinking", "thinking": "R"}, text("A"))),
        ("cot", PLAIN | {"cot": "R"}),
    ],
)
def test_a_key_that_matters_is_refused_until_ignored_on_purpose(key, row, module):
    with pytest.raises(UserError, match=rf"a\.jsonl:1: .*--ignore-keys {key}\b"):
        module([row]).prepare_data()
    summary = module([row], data__ignore_keys=key).splits[0].index.summary
    assert [name for name in summary["unread_columns"] if name.endswith(key)]
    assert summary["digest"] == module([PLAIN]).splits[0].index.summary["digest"]


def test_keys_that_change_nothing_give_the_clean_rows(module):
    rows = [
        PLAIN | {"weight": 12, "label": 0, "tools": [], "video_path": "a.mp4", "thinking": False},
        CHAT | {"kto_tag": True, "rejected": None, "loss_weight": 1, "history": [], "choices": []},
        *(CHAT | {"label": class_number} for class_number in (0, 2)),
        {"image": "a.png", "question": "Q", "chosen": "A", "rejected": "B"},
    ]
    digest = module(rows, data__answer_column="chosen").splits[0].index.summary["digest"]
    assert digest == module([PLAIN] * 5).splits[0].index.summary["digest"]


def test_check_lists_ignored_keys_at_every_depth(tiny_model, folder, capsys):
    image = {"type": "image_url", "image_url": {"url": "a.png", "detail": "low"}, "note": "x"}
    row = {"id": 1, "messages": [said("user", [image, text("Q")], name="bob"), said("assistant", "A", weight=1)]}
    flags = ["--model", tiny_model, "--dataset", write_jsonl(folder / "a.jsonl", [row])]
    expected = ["id", "messages.name", "messages.content.note", "messages.content.image_url.detail"]
    assert run_here("check", "--json", *flags) == 0
    assert json.loads(capsys.readouterr().out)["train"]["unread_columns"] == expected
    assert run_here("check", *flags) == 0
    assert f"ignored, not read: {', '.join(expected)}" in " ".join(capsys.readouterr().out.split())


def test_history_and_context_come_before_the_question(folder, read):
    row = {"history": [["H", "I"]], "messages": [said("system", "S"), said("user", "Q"), said("assistant", "A")]}
    expected = ["system: S", "user: H", "assistant: I", "user: Q", "assistant: A"]
    assert read(write_jsonl(folder / "a.jsonl", [row])) == [expected]
    path = write_jsonl(folder / "a.jsonl", [PLAIN | {"context": "C"}])
    assert read(path, question_column="context,question") == [["user: {a}C\nQ", "assistant: A"]]


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("<image 2> or <image 1>?", "{b} or {a}?"),
        ("<|image_1|>\n<|image_2|>\nQ", "{a}{b}Q"),
        ("<image1>Q<image0>", "{b}Q{a}"),
        ("<image><image>Is <image 2> red?", "{a}{b}Is <image 2> red?"),
    ],
)
def test_numbered_tags(question, expected, folder, read):
    rows = [{"images": BOTH, "question": question}, {"image_2": "b.png", "image_1": "a.png", "question": question}]
    assert read(write_jsonl(folder / "a.jsonl", rows)) == [[f"user: {expected}"]] * 2
    with pytest.raises(UserError, match="2 images, and its text has <image 3>"):
        read(write_jsonl(folder / "a.jsonl", [rows[0] | {"question": "<image 3>"}]))


@pytest.mark.parametrize(
    "fields",
    [
        {"choices": COLOURS, "answer": "C"},
        {"choices": COLOURS, "answer": "Blue"},
        {"choices": COLOURS, "correct_choice_idx": 3},
        {"options": str(COLOURS), "answer": "(c)"},
        {"options": ["A. red", "B. green", "C. blue"], "answer": "C. blue"},
        {"options": dict(zip("ABC", COLOURS, strict=True)), "answer": "C"},
        {"choices": {"text": COLOURS, "label": ["1", "2", "3"]}, "answerKey": "3"},
        {"A": "red", "B": "green", "C": "blue", "D": "", "answer": "C"},
        {"a": "red", "b": "green", "c": "blue", "answer": 3},
        {"option_1": "red", "option_2": "green", "option_3": "blue", "answer": "blue"},
        {"question": "Q\nA. red\nB. green\nC. blue", "choices": COLOURS, "answer": "C"},
    ],
)
def test_options_get_letters(fields, folder, read):
    path = write_jsonl(folder / "a.jsonl", [{"image": "a.png", "question": "Q"} | fields])
    assert read(path) == [["user: {a}Q\nA. red\nB. green\nC. blue", "assistant: C"]]


@pytest.mark.parametrize(
    ("options", "answers", "given", "letters"),
    [
        (COLOURS, [1, 0, 2], "auto", "BAC"),
        (COLOURS, [1, 3, 2], "auto", "ACB"),
        (COLOURS, [1, 2], "auto", None),
        (COLOURS, [0, 3], "auto", None),
        (COLOURS, [1, 2], "from_0", "BC"),
        (COLOURS, [1, "A"], "from_1", "AA"),
        (["2", "7", "1"], [1, 7], "auto", "CB"),
        (["2", "7", "1"], [1, 2], "auto", None),
    ],
)
def test_only_the_whole_file_says_how_a_number_counts(options, answers, given, letters, folder, read):
    path = write_jsonl(folder / "a.jsonl", [PLAIN | {"choices": options, "answer": answer} for answer in answers])
    if letters:
        assert "".join(row[1][-1] for row in read(path, choice_answers=given)) == letters
        assert read(path, "train[:1]", choice_answers=given)[0][1][-1] == letters[0]
    else:
        with pytest.raises(UserError, match=r"among its choices.*--choice-answers from_0 or from_1"):
            read(path)


def test_reasoning_is_trained_where_the_template_shows_it(module, tmp_path):
    model = BUILDERS["qwen3_5"](tmp_path / "model")
    rows = [answered(reasoning_content="one"), answered({"type": "reasoning", "value": "one"}, text("A"))]
    data = module([*rows, PLAIN | {"reasoning": "one"}], model)
    for row in data.splits[0].rows():
        encoded = data.encoder.encode(row)
        trained = data.encoder.spec.tokenizer.decode(encoded.input_ids[encoded.supervised])
        assert (row.answer, trained) == ("A", "one\n</think>\n\nA<|im_end|>")
    with pytest.raises(UserError, match="leaves out an earlier answer's reasoning_content"):
        module([{"image": "a.png", "messages": chat("Q", "Q2", reasoning_content="one")}], model).prepare_data()


def test_accepted_answers_reach_the_index_and_not_its_digest(module):
    asked = {"image": "a.png", "question": "Q"}
    parses = [{"question": "Q", "answer": answer} for answer in "AB"]
    rows = [
        asked | {"answers": ["B", "A", "A"]},
        asked | {"multiple_choice_answer": "A", "answers": [{"answer": "B"}, {"answer": "A"}]},
        {"image": "a.png", "ground_truth": json.dumps({"gt_parses": parses})},
        PLAIN,
    ]
    split = module(rows).splits[0]
    assert [row.accepted for row in split.rows()] == [("B", "A", "A"), ("B", "A"), ("A", "B"), ()]
    assert split.index.summary["digest"] == module([PLAIN] * 4).splits[0].index.summary["digest"]


@pytest.mark.parametrize(
    "row",
    [
        {"image_id": "a", "question": "Q", "answer": "A"},
        {"meta": {"shot": "a.png"}, "question": "Q", "answer": "A"},
        {"id": 4, "pic": "a.png", "frage": "Q", "antwort": "A"},
        {"body": {"chat": [said("user", "<img>a.png</img>Q"), said("assistant", "A")]}},
    ],
)
def test_the_flags_that_a_refusal_offers_work(row, module):
    with pytest.raises(UserError, match=f"first row has the keys {', '.join(row)}") as error:
        module([row]).prepare_data()
    words = shlex.split(re.search("add to your command: (.*)", str(error.value))[1])
    flags = {"data__" + flag[2:].replace("-", "_"): value for flag, value in zip(words[::2], words[1::2], strict=True)}
    digest = module([row], **flags).splits[0].index.summary["digest"]
    assert digest == module([PLAIN]).splits[0].index.summary["digest"]


def test_one_cause_is_said_once(module):
    with pytest.raises(UserError) as error:
        module([PLAIN | {"image": f"{number}.png"} for number in range(30)]).prepare_data()
    message = str(error.value)
    assert message.count("does not exist") == 1
    assert re.search(r"29 more rows: \S+a\.jsonl:2 \(\S+/1\.png\)", message)
    assert "not read" not in message


def test_a_vision_model_needs_an_image_unless_text_is_meant(tiny_model, folder, tmp_path, module, capsys):
    rows = [{"question": "Q", "answer": "A", "images": [], "frame_id": 7}]
    path, run = write_jsonl(folder / "text.jsonl", rows), tmp_path / "run"
    flags = train_flags(tiny_model, path, run, "--resume")
    assert run_here("check", *flags) == run_here(*flags) == 2
    assert " ".join(capsys.readouterr().err.split()).count("were not read: frame_id") == 2
    assert run_here(*flags, "--max-steps", 1, "--image-column", "") == 0
    assert run_here(*flags, "--max-steps", 2) == 0  # as a run from before the rule is resumed
    data = module([PLAIN])
    assert len(load_splits(data.encoder, make_settings(tiny_model, path), is_finished=True)[0]) == 1
    with pytest.raises(UserError, match=r"(?s)No row .* has an image.*--ignore-keys frame_id"):
        load_split(str(path), None, data.encoder, data.settings)
    with pytest.raises(UserError, match=r"No row .* has an image"):
        list(read_rows(str(path), None, data.settings, expects_images=True))
    with pytest.raises(UserError, match="it has audio_path"):
        module([PLAIN, {"question": "Q", "answer": "A", "audio_path": "a.mp3"}]).prepare_data()


@pytest.mark.parametrize(
    ("family", "answer", "warns"),
    [("qwen2_5_vl", "[10, 20, 300, 400]", True), ("qwen2_5_vl", "1, 2", False), ("qwen2_vl", "[1, 2, 3, 4]", False)],
)
def test_boxes_in_pixels_of_a_resized_image(family, answer, warns, module, folder, tmp_path):
    draw(folder / "large.png", 0, (640, 480))
    model = BUILDERS[family](tmp_path / "model")
    data = module([PLAIN | {"image": "large.png", "answer": answer}], model, model__max_image_tokens=16)
    warnings, images = box_warnings(data.splits[0], data.encoder.spec), data.encoder.spec.processor.image_processor
    _, height, width = images(images=[str(folder / "large.png")])["image_grid_thw"][0] * images.patch_size
    assert [f"640 x 480 is resized to {width} x {height}" in warning for warning in warnings] == [True] * warns


@pytest.mark.parametrize("inside", ["", "adapter"])
def test_a_run_is_no_model(inside, module, tmp_path):
    for name in ("recipe.json", "adapter/adapter_config.json"):
        write_jsonl(tmp_path / "run" / name, [{}])
    with pytest.raises(UserError, match=rf"adapter.*export {tmp_path / 'run'} --output merged"):
        module([PLAIN], tmp_path / "run" / inside).prepare_data()
