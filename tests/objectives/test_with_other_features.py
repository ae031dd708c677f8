"""DPO and GRPO where they meet documents, reasoning, dropout and `compare`."""

import json
import math

import pytest
from PIL import Image

import vlm_finetune as vf
from tests.support import rewards
from tests.support.data import write_jsonl
from tests.support.families import save_tiny_causal, save_tiny_t5
from tests.support.runs import column, make_settings, run_here, train_flags
from vlm_finetune import FinetuneDataModule, UserError
from vlm_finetune.data.row import Row, Turn
from vlm_finetune.metrics.references import scorable

ONE = ("--max-steps", 1)
PAIR = {"question": "one", "chosen": "red", "rejected": "two"}


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    return save_tiny_causal(tmp_path_factory.mktemp("thinker"), "llama", "qwen3")


def sides(model, folder, row, **values):
    rows = write_jsonl(folder / "rows.jsonl", [row])
    data = FinetuneDataModule(make_settings(model, rows, objective__name="dpo", **values))
    return data.splits[0].index.sequences(0, data.encoder)


def test_the_sides_documents_may_differ_in_length(tiny_model, tmp_path):
    pages = [Image.new("RGB", (40, 40), colour) for colour in ("red", "blue")]
    pages[0].save(tmp_path / "a.pdf", save_all=True, append_images=pages[1:])
    pages[1].save(tmp_path / "b.pdf")
    found = sides(tiny_model, tmp_path, PAIR | {"image": "a.pdf", "rejected_images": ["b.pdf"]})
    assert [len(side.images) for side in found] == [2, 1]


def test_both_sides_boxes_are_in_the_models_convention(tiny_model, tmp_path):
    Image.new("RGB", (100, 100)).save(tmp_path / "a.png")
    boxes = {side: [{"label": "cat", "xyxy": [0, 0, end, end]}] for side, end in (("chosen", 100), ("rejected", 10))}
    chosen, rejected = sides(tiny_model, tmp_path, {"image": "a.png"} | boxes, data__layout="objects")
    assert "cat 000 000 999 999" in chosen.text and "cat 000 000 100 100" in rejected.text


@pytest.mark.parametrize("key", ["rejected_videos", "chosen_reasoning"])
def test_a_column_of_one_side_is_not_passed_over(thinker, tmp_path, key):
    with pytest.raises(UserError, match=f"--ignore-keys {key}"):
        sides(thinker, tmp_path, PAIR | {key: "three"})
    assert len(sides(thinker, tmp_path, PAIR | {key: "three"}, data__ignore_keys=key)) == 2


def test_reasoning_that_the_template_cuts_out_of_a_side_is_refused(thinker, tmp_path):
    texts = ("<think>three</think>red", "one", "two")
    turns = [
        {"role": role, "content": text} for role, text in zip(("assistant", "user", "assistant"), texts, strict=True)
    ]
    with pytest.raises(UserError, match="leaves out the <think> block"):
        sides(thinker, tmp_path, PAIR | {"rejected": turns})
    assert "three" in sides(thinker, tmp_path, PAIR | {"rejected": texts[0]})[1].text


def test_the_models_own_dropout_is_no_gain(tmp_path):
    model, rows = save_tiny_t5(tmp_path / "model", dropout_rate=0.3), write_jsonl(tmp_path / "rows.jsonl", [PAIR])
    assert run_here(*train_flags(model, rows, tmp_path / "run", "--objective", "dpo", *ONE)) == 0
    assert column(tmp_path / "run", "loss") == pytest.approx([math.log(2)], abs=1e-5)


def test_grpo_reasons_as_its_start_did_and_a_reward_sees_the_reasoning(thinker, tmp_path):
    seen, rows = [], [{"question": "one", "reasoning": "two", "answer": "red"}]

    def noted(completions):
        seen.extend(turns[0]["content"] for turns in completions)
        return [0, 1]

    start = vf.train(model=thinker, dataset=rows, max_steps=1, output_dir=tmp_path / "start")
    drawing = {"objective": "grpo", "reward": noted, "generations": 2, "max_new_tokens": 3, "max_steps": 1}
    vf.train(init_from=start, dataset=rows, output_dir=tmp_path / "run", **drawing)
    assert json.loads((tmp_path / "run/sources.json").read_text())["reasons"]
    assert len(seen) == 2 and all(seen)  # three tokens are all reasoning, which TRL gives to a reward too


def test_a_row_that_is_scored_at_an_earlier_answer_keeps_its_columns():
    turns = Turn.of("user", "one"), Turn.of("assistant", "red"), Turn.of("user", "two")
    assert scorable([Row("", turns, columns={"size": 7})]) == {0: Row("", turns[:2], columns={"size": 7})}


def test_compare_ranks_a_dpo_runs_pairs_for_every_run(flags, tiny_model, pairs, tmp_path):
    runs = [tmp_path / name for name in ("dpo", "sft", "grpo")]
    assert run_here(*train_flags(tiny_model, pairs, runs[0], "--objective", "dpo", "--val-fraction", 0.3, *ONE)) == 0
    assert run_here(*train_flags(tiny_model, pairs, runs[1], "--answer-column", "chosen", *ONE)) == 0
    assert run_here(*flags("grpo", runs[2], *ONE, "--reward", rewards.named(rewards.vowels))) == 0
    compared = vf.compare(runs, output=tmp_path / "out.json", max_new_tokens=2, trust_remote_code=True)
    assert all({"prefers_chosen", "reward"} <= run["scores"].keys() for run in compared.runs)
    assert "objective      DPO, sigmoid loss, beta 0.1\n" in (runs[0] / "adapter/README.md").read_text()
    assert "objective      GRPO, rewards ['vowels=1'], beta 0\n" in (runs[2] / "adapter/README.md").read_text()
