"""Clips against each family's stock processor and model."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from transformers import LlavaOnevisionProcessor
from transformers.video_utils import VideoMetadata

from tests.support.clips import all_frames, write_clip
from tests.support.data import draw, write_jsonl
from tests.support.reference import relative_error
from tests.support.runs import make_settings
from tests.support.steps import one_step
from tests.support.stock import FRAMES, Stock
from vlm_finetune import FinetuneDataModule
from vlm_finetune.engine.fast_path import STOCK
from vlm_finetune.engine.generation.generator import Generator
from vlm_finetune.models.families import qwen

WITH_VIDEO = ["smolvlm", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "internvl", "gemma4", "llava_onevision"]
# The frames and the rate of each clip, and the four frames that are taken of it.
CLIPS = {"a.mp4": (31, 3, [0, 10, 20, 30]), "b.mp4": (3, 1, [0, 1, 2])}
ROWS = [
    (["a.mp4", "What is it?"], "red"),
    (["a.mp4", "What colour is this?"], "blue one"),
    (["Describe", "b.mp4"], "green"),
    (["0.png", "What is it?"], "white"),
    (["Say hi."], "Hi!"),
]
MIXED = (["0.png", "a.mp4", "one", "b.mp4", "1.png"], "black")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    for seed, (name, (frames, rate, _)) in enumerate(CLIPS.items()):
        write_clip(folder / name, frames, rate, seed, size=(48, 32))
        draw(folder / f"{seed}.png", seed, (32, 32))
    return folder


def messages(parts, answer):
    def part(text):
        kind = "video" if text in CLIPS else "image" if text.endswith(".png") else "text"
        return {"type": kind, kind: text}

    turns = {"user": parts, "assistant": [answer]}
    return [{"role": role, "content": list(map(part, content))} for role, content in turns.items()]


def settings_of(model, folder, rows, **values):
    dataset = write_jsonl(folder / "rows.jsonl", [{"messages": messages(*row)} for row in rows])
    return make_settings(model, dataset, data__gbs=len(rows), data__video_frames=4, data__max_length=1024, **values)


class StockVideo(Stock):
    """Hands the processor the source's own rate and its frames' indices."""

    def inputs(self, parts, answer=None):
        chat = messages(parts, answer or "")[: 2 if answer else 1]
        text = self.processor.apply_chat_template(chat, add_generation_prompt=not answer)
        if hasattr(self.processor, "vision_start_token"):  # transformers 5.15 would wrap a clip twice
            text = text.replace("<|vision_start|><|video_pad|><|vision_end|>", "<|video_pad|>")
        if isinstance(self.processor, LlavaOnevisionProcessor):  # a prompt ends as the start of a trained answer does
            text = text.replace("assistant\n", "assistant \n")
        media = {}
        if images := [Image.open(self.images / name) for name in parts if name.endswith(".png")]:
            media["images"] = [images]
        if names := [name for name in parts if name in CLIPS]:
            media["videos"] = [[all_frames(self.images / name)[CLIPS[name][2]] for name in names]]
            media["video_metadata"] = [
                VideoMetadata(frames, rate, duration=frames / rate, frames_indices=list(taken))
                for frames, rate, taken in map(CLIPS.get, names)
            ]
            media["do_sample_frames"] = False
        return self.processor(text=[text], add_special_tokens=False, return_tensors="pt", **media)

    def loss(self, parts, answer):
        inputs = self.inputs(parts, answer)
        ids, labels = inputs["input_ids"][0].tolist(), torch.full_like(inputs["input_ids"], -100)
        wanted = self.tokenizer.encode(self.frame.before + answer + self.frame.after, add_special_tokens=False)
        (start,) = (place for place in range(len(ids)) if ids[place : place + len(wanted)] == wanted)
        labels[0, start : start + len(wanted)] = torch.tensor(wanted)
        return self.model(**inputs, labels=labels).loss * len(wanted), len(wanted)


@pytest.mark.parametrize(
    ("name", "layers"), [*((name, None) for name in WITH_VIDEO), ("smolvlm", 0), ("qwen2_5_vl", 1)]
)
def test_loss_gradients_and_answers_are_the_stock_ones(model_of, folder, tmp_path, name, layers):
    if name == "gemma4" and transformers.__version__.startswith("5.15."):
        pytest.skip("this version's own forward pass fails on a video, so there is nothing to compare with")
    rows = ROWS + [MIXED] * (name != "smolvlm")  # its stock processor cannot take both in a row
    if name in ("internvl", "gemma4", "llava_onevision"):  # theirs need clips of one length in a pass
        rows = [*ROWS[:2], *ROWS[3:], (["0.png", "a.mp4", "one"] + ["1.png"] * (name != "gemma4"), "black")]
    module, gradients = one_step(settings_of(model_of(name), folder, rows, model__train_vision_layers=layers))
    network = module.network
    assert not network.path.off and not network.path.dropped
    assert network.images.encoded == {"smolvlm": 3, "internvl": 3, "gemma4": 2}.get(name, 4)

    module.save(tmp_path / "adapter")
    stock = StockVideo(model_of(name), tmp_path / "adapter", FRAMES[name], folder)
    losses, counts = zip(*(stock.loss(*row) for row in rows), strict=True)
    (loss := sum(losses) / sum(counts)).backward()
    assert module.latest_metrics["loss"] == pytest.approx(loss.item(), rel=1e-5)
    for key, weight in stock.model.get_base_model().named_parameters():
        assert not weight.requires_grad or relative_error(gradients[key], weight.grad) < 1e-4, key

    read = list(map(module.data.splits[0].index.row, range(len(rows))))
    expected = []
    for parts, _ in rows:
        inputs, ends = stock.inputs(parts), network.encoder.chat.end_ids(False)
        written = stock.model.generate(**inputs, do_sample=False, max_new_tokens=4, eos_token_id=ends)
        expected.append([token for token in written[0, inputs["input_ids"].shape[1] :].tolist() if token not in ends])
    assert [each.token_ids for each in Generator(network).generate(read, 4)] == expected

    network.path = STOCK
    with torch.no_grad():
        plain = -network(network.collator()(list(map(network.encoder.encode, read)))).mean()
    assert plain.item() == pytest.approx(loss.item(), rel=1e-5)
    assert [each.token_ids for each in Generator(network).generate(read, 4)] == expected


@pytest.mark.parametrize("name", ["smolvlm", "gemma4"])
def test_a_row_that_the_stock_processor_cannot_take_has_one_loss_on_both_paths(model_of, folder, name):
    rows = [MIXED if name == "smolvlm" else (["a.mp4", "one", "b.mp4"], "black")]
    fast, plain = (one_step(settings_of(model_of(name), folder, rows, fast__plain=on))[0] for on in (False, True))
    assert not fast.network.path.off and fast.latest_metrics["loss"] == pytest.approx(
        plain.latest_metrics["loss"], rel=1e-5
    )


@pytest.mark.parametrize("name", ["idefics3", "gemma3", "mllama"])
def test_other_families_get_the_frames_as_images(model_of, folder, tmp_path, name):
    stills = {clip: [f"{clip}-{number}.png" for number in taken] for clip, (_, _, taken) in CLIPS.items()}
    for clip, names in stills.items():
        for still, frame in zip(names, all_frames(folder / clip)[CLIPS[clip][2]], strict=True):
            Image.fromarray(frame).save(folder / still)
    module, _ = one_step(settings_of(model_of(name), folder, ROWS))
    module.save(tmp_path / "adapter")
    as_images = [([each for part in parts for each in stills.get(part, [part])], answer) for parts, answer in ROWS]
    rows = [{"messages": messages(*row), "images": [p for p in row[0] if p.endswith(".png")]} for row in as_images]
    loss, _ = Stock(model_of(name), tmp_path / "adapter", FRAMES[name], folder).backward(rows)
    assert module.latest_metrics["loss"] == pytest.approx(loss, rel=1e-4)
    assert module.network.images.encoded == 4 + 3 + 1


@pytest.mark.parametrize("name", ["smolvlm", "qwen3_vl", "idefics3"])
def test_questions_share_the_whole_clip(model_of, folder, name):
    data = FinetuneDataModule(settings_of(model_of(name), folder, ROWS[:2]))
    index = data.splits[0].index
    assert index.summary["images"] == 1 and len(set(index.facts["prefix"])) == 1
    assert index.facts["prefix_tokens"][0] == index.encoded(0, data.encoder).image_spans[-1][1]


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl"])
def test_image_budget_holds_for_each_pair_of_frames(model_of, tmp_path, name):
    rows = [
        {"video": write_clip(tmp_path / f"{n}.mp4", n, size=(320, 192)).name, "question": "Q", "answer": "A"}
        for n in (1, 4, 7)
    ]
    data = FinetuneDataModule(
        make_settings(model_of(name), write_jsonl(tmp_path / "a.jsonl", rows), model__max_image_tokens=16)
    )
    ids = [data.splits[0].index.encoded(number, data.encoder).input_ids for number in range(3)]
    assert [np.count_nonzero(each == data.encoder.spec.image_token_id) for each in ids] == [15, 2 * 15, 4 * 15]


def test_start_up_comparison_catches_wrong_clip_positions(model_of, folder, monkeypatch):
    monkeypatch.setattr(qwen, "clip_steps", lambda clips: {})
    path = one_step(settings_of(model_of("qwen2_5_vl"), folder, ROWS[:1]))[0].network.path
    assert "differ from the stock" in path.off["vision_cache"] and "packing" not in path
    assert not one_step(settings_of(model_of("qwen2_5_vl"), folder, ROWS[3:]))[0].network.path.off
