"""Each migrated recipe, with a tiny model of its family and local rows in its dataset's layout."""

import json

import pytest
from datasets import Dataset, Features, Image, List, Value

from tests.support.data import draw
from tests.support.families import BUILDERS
from tests.support.ranks import train_on_ranks
from tests.support.runs import column, run_here


def save_like_the_hub(folder, splits, features=None):
    for split, rows in splits.items():
        (folder / "data").mkdir(parents=True, exist_ok=True)
        Dataset.from_list(rows, features=features).to_parquet(folder / f"data/{split}-00000-of-00001.parquet")
    return folder


@pytest.fixture
def picture(tmp_path):
    return lambda seed: {"bytes": draw(tmp_path / f"{seed}.png", seed).read_bytes(), "path": None}


@pytest.fixture
def swapped(tmp_path):
    def flags(recipe, family, dataset, *more):
        model, run = BUILDERS[family](tmp_path / "model"), tmp_path / "run"
        return [
            "--recipe",
            recipe,
            "--model",
            model,
            "--dataset",
            dataset,
            "--output-dir",
            run,
            "--accelerator",
            "cpu",
            *more,
        ]

    return flags


@pytest.mark.parametrize("more", [[], ["--use-4bit"]])
def test_nemo_hf_vlm(swapped, picture, tmp_path, more):
    rows = [{"image": picture(n), "text": f"red {n}"} for n in range(12)]
    dataset = save_like_the_hub(tmp_path / "items", {"train": rows}, Features(image=Image(), text=Value("string")))
    assert run_here(*swapped("nemo_hf_vlm", "qwen2_vl", dataset, "--max-steps", 6, *more)) == 0
    run = tmp_path / "run"
    assert (column(run, "rows"), column(run, "lr")) == ([2] * 6, [1e-5] * 6)
    assert column(run, "epoch")[4] == 1
    assert min(column(run, "supervised_tokens")) > 2 * len(["Describe", "accurately", "the", "given", "image", "."])
    assert json.loads((run / "summary.json").read_text())["precision"] == "bf16"


@pytest.mark.parametrize(("more", "result"), [([], "model"), (["--use_adapters"], "adapter")])
def test_trl_sft_vlm(swapped, picture, tmp_path, more, result):
    def part(text):
        return {"index": None if text else 0, "text": text, "type": "text" if text else "image"}

    turns = [
        {"role": "user", "content": [part("What is it?"), part(None)]},
        {"role": "assistant", "content": [part("red")]},
    ]
    rows = [{"messages": turns, "images": [picture(n)]} for n in range(5)]
    features = Dataset.from_list(rows).features | {"images": List(Image())}
    dataset = save_like_the_hub(tmp_path / "mix", {"train": rows[:3], "test": rows[3:]}, Features(features))
    train_on_ranks(2, *swapped("trl_sft_vlm", "mllama", dataset, "--epochs", 2, "--lr", 0.003, *more))
    run = tmp_path / "run"
    assert column(run, "rows") == [3, 3]
    assert column(run, "val_loss")[1] < column(run, "val_loss")[0]
    assert (run / result / "processor_config.json").exists()


@pytest.mark.parametrize(
    ("family", "more"),
    [
        (
            "base_llama",
            ["--bnb_4bit_quant_type", "fp4", "--use_bnb_nested_quant", "--optimizer_name", "adamw_bnb_8bit"],
        ),
        ("base_llama", ["--use_4_bit", "False", "--use_8_bit", "True", "--use_multi_gpu", "False"]),
        ("t5", []),
    ],
)
def test_trl_qlora(swapped, tmp_path, family, more):
    rows = [{"messages": f"### user: one {n}\n### assistant: {'two three ' * 400 * (n == 0)}yes\n"} for n in range(400)]
    dataset = save_like_the_hub(tmp_path / "oasst", {"train": rows})
    assert run_here(*swapped("trl_qlora", family, dataset, *more)) == 0
    run = tmp_path / "run"
    assert column(run, "rows") == [4, 4, 4]
    assert 512 < column(run, "tokens")[0] < 2 * 512
    adapter = json.loads((run / "adapter/adapter_config.json").read_text())
    assert (adapter["lora_alpha"], adapter["lora_dropout"]) == (32, 0.05)


def test_liger_qwen2_vl(swapped, picture, tmp_path, capsys):
    pairs = [{"user": f"How many {n}?", "assistant": "two", "source": "AI2D"} for n in range(3)]
    rows = [{"images": [picture(n)], "texts": pairs} for n in range(10)]
    features = Dataset.from_list(rows).features | {"images": List(Image())}
    dataset = save_like_the_hub(tmp_path / "cauldron", {"train": rows}, Features(features))
    more = ["--use_liger", "False", "--set", "data.config=none", "--gbs", 6]  # Liger's kernels have tests of their own
    assert run_here(*swapped("liger_qwen2_vl", "qwen2_vl", dataset, *more)) == 0
    run, said = tmp_path / "run", capsys.readouterr().out
    assert "27 rows about 9 images" in said
    assert "3 rows about 1 image" in said
    assert "Efficiency over 3 steps after warm-up" in said
    assert column(run, "mean_step_seconds")[-1] == pytest.approx(sum(column(run, "step_seconds")[2:]) / 3)
    assert len(column(run, "peak_memory_gb")) == len(column(run, "mean_tokens_per_second")) == 3
