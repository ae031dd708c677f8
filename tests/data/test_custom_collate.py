"""`data.collate_fn`, against transformers' own loss on the very batch that the function returns."""

import json
from functools import partial

import datasets
import pytest
import torch
from PIL import Image
from transformers import AutoProcessor, AutoTokenizer

from tests.support.data import draw, write_jsonl
from tests.support.families import BUILDERS
from tests.support.runs import ROOT, column, make_settings, run_here, run_process
from tests.support.steps import one_step
from vlm_finetune import FinetuneDataModule, UserError, skipped_token_ids, train

ANSWERS = ["red", "a blue square on white", "two", "nothing at all"]


def messages_of(answer):
    user = [{"type": "image"}, {"type": "text", "text": "What is it?"}]
    return [{"role": "user", "content": user}, {"role": "assistant", "content": [{"type": "text", "text": answer}]}]


def usual(examples, processor, side="right", as_in_nemo=False):
    texts = [processor.apply_chat_template(example["messages"], tokenize=False) for example in examples]
    images = [example["images"] for example in examples]
    processor.tokenizer.padding_side = side
    batch = processor(text=texts, images=images, padding=True, return_tensors="pt")
    batch["pixel_values"] = batch["pixel_values"].to(torch.bfloat16)
    labels = batch["input_ids"].clone()
    labels[torch.isin(labels, skipped_token_ids(processor))] = -100
    batch["labels"] = labels
    if as_in_nemo:  # shifted already, and masked by a tensor of its own
        batch["labels"] = batch["input_ids"].roll(-1, 1).index_fill(1, torch.tensor(labels.shape[1] - 1), -100)
        batch["loss_mask"] = labels.roll(-1, 1) != -100
    return batch


def own_columns(examples, processor):
    assert all(type(example["meta"]["weight"]) is float and example["name"] == "gone.png" for example in examples)
    chats = [{"messages": messages_of(example["words"]), "images": [example["meta"]["scan"]]} for example in examples]
    return usual(chats, processor)


@pytest.fixture
def chats(tmp_path):
    """The records as a collate_fn must get them. They are also in `chats.jsonl` and `own.jsonl`."""
    for seed in range(4):
        draw(tmp_path / f"{seed}.png", seed)
    rows = [{"messages": messages_of(answer), "images": [f"{n}.png"]} for n, answer in enumerate(ANSWERS)]
    write_jsonl(tmp_path / "chats.jsonl", rows)
    own = [
        {"words": answer, "name": "gone.png", "meta": {"scan": f"{n}.png", "weight": 1.5}}
        for n, answer in enumerate(ANSWERS)
    ]
    write_jsonl(tmp_path / "own.jsonl", own)
    return [row | {"images": [Image.open(tmp_path / row["images"][0]).convert("RGB")]} for row in rows]


@pytest.mark.parametrize(
    ("family", "file", "function", "side"),
    [
        ("idefics3", "chats.jsonl", partial(usual, side="left"), "left"),
        ("idefics3", "chats.jsonl", partial(usual, as_in_nemo=True), "right"),
        ("qwen2_vl", "own.jsonl", own_columns, "right"),
        ("gemma3", "chats.parquet", "no processor parameter", "right"),
    ],
)
def test_the_loss_is_that_of_transformers(family, file, function, side, chats, tmp_path):
    model = BUILDERS[family](tmp_path / "model")
    processor = AutoProcessor.from_pretrained(model)
    if file.endswith(".parquet"):
        datasets.Dataset.from_list(chats).to_parquet(tmp_path / file)
        function = lambda examples: usual(examples, processor)  # noqa: E731
    settings = make_settings(model, tmp_path / file, data__collate_fn=function, data__eval_dataset=str(tmp_path / file))
    settings.data.mbs = 4 if side == "left" else 3  # with left padding, the loss depends on the batch's width
    module, gradients = one_step(settings)

    if not file.endswith(".parquet"):
        processor = module.data.encoder.spec.processor  # it has the run's image budget
    stock = usual(chats, processor, side)
    inputs = {name: value.float() if value.is_floating_point() else value for name, value in stock.items()}
    loss = module.network.model(**inputs).loss
    module.zero_grad()
    loss.backward()
    metrics = module.latest_metrics
    assert module.network.path.on == []
    assert metrics["supervised_tokens"] == metrics["val_supervised_tokens"] == stock["labels"][:, 1:].ne(-100).sum()
    assert [metrics["loss"], metrics["val_loss"]] == pytest.approx([loss.item()] * 2, rel=1e-5)
    expected = {name: weight.grad for name, weight in module.trainable().items() if weight.grad is not None}
    torch.testing.assert_close(gradients, expected, rtol=1e-3, atol=1e-6)


def test_a_seq2seq_model_takes_labels_of_their_own_length(tmp_path):
    def collate_fn(examples, tokenizer):
        targets = [example["b"] for example in examples]
        batch = tokenizer(
            [example["a"] for example in examples], text_target=targets, padding=True, return_tensors="pt"
        )
        batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
        return batch

    model, rows = BUILDERS["t5"](tmp_path / "model"), [{"a": "say it", "b": answer} for answer in ANSWERS]
    module, _ = one_step(make_settings(model, write_jsonl(tmp_path / "a.jsonl", rows), data__collate_fn=collate_fn))
    expected = module.network.model(**collate_fn(rows, AutoTokenizer.from_pretrained(model))).loss
    assert module.latest_metrics["loss"] == pytest.approx(expected.item(), rel=1e-5)


def test_the_shipped_recipe_with_a_mix_in_check_on_two_ranks_and_resumed(tiny_model, tmp_path, capsys):
    draw(tmp_path / "a.png", 0)
    rows = [{"image": "a.png", "question": "What?", "answer": answer} for answer in ANSWERS]
    flags = ["--recipe", ROOT / "recipes/custom_collate.py", "--model", tiny_model, "--split", "train[:12]"]
    flags += ["--mix", write_jsonl(tmp_path / "more.jsonl", rows), "--set", "data.mix.more.val_fraction=0"]
    flags += ["--accelerator", "cpu", "--precision", "fp32", "--gbs", 12, "--max-steps", 3, "--lr", 0.003]
    assert run_here("check", *flags, "--json") == 0
    checked = json.loads(capsys.readouterr().out)
    assert checked["fast_path"]["on"] == []
    assert "Where is this parcel going?" in "".join(checked["rows"][0]["supervised"])

    one, two = tmp_path / "one", tmp_path / "two"
    flags += ["--set", "schedule.name=constant"]
    assert run_here(*flags, "--output-dir", one) == 0
    assert column(one, "supervised_tokens") == [checked["train"]["supervised_tokens"]["total"]] * 3
    sharded = run_process(*flags, "--output-dir", two, "--max-steps", 2, "--devices", 2, "--strategy", "fsdp2")
    assert sharded.returncode == 0, sharded.stderr
    assert run_here(*flags, "--output-dir", two, "--resume") == 0
    for name in ("supervised_tokens", "loss", "grad_norm"):
        assert column(two, name) == pytest.approx(column(one, name), rel=1e-4)
    assert column(two, "val_loss")[-1] == pytest.approx(column(one, "val_loss")[-1], rel=1e-4)


def test_evaluate_finds_the_held_out_row_of_records_given_in_python(tiny_model, chats, tmp_path, capsys):
    options = {"val_fraction": 0.25, "max_steps": 1, "accelerator": "cpu", "precision": "fp32"}
    train(model=str(tiny_model), dataset=chats, collate_fn=usual, output_dir=tmp_path / "run", **options)
    assert run_here("evaluate", tmp_path / "run", "--max-new-tokens", 1) == 0
    shown = capsys.readouterr()
    assert "Answering 1 row" in shown.out + shown.err
    assert "collate_fn usual" in shown.err
    assert "differ from" not in shown.err
    assert "no longer has" not in shown.err


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"objective__name": "dpo"}, "--objective dpo .* cannot use data.collate_fn"),
        ({"objective__name": "grpo", "objective__rewards": ["exact_match"]}, "--objective grpo .* data.collate_fn"),
        ({"evaluation__monitor": "exact_match", "data__val_fraction": 0.5}, "Drop --monitor"),
        ({"data__collate_fn": lambda examples: examples[0]["typo"]}, r"(?s)collate.py:\d+: KeyError.*jsonl:1"),
        ({"data__collate_fn": lambda _: {"input_ids": torch.ones(1, 3)}}, "`labels` .* it is missing"),
        ({"data__collate_fn": lambda _: {"input_ids": torch.ones(1, 3), "labels": torch.full((1, 3), -100)}}, "-100"),
    ],
)
def test_what_cannot_work_is_refused_before_the_weights_load(values, message, tiny_model, chats, tmp_path):
    settings = make_settings(tiny_model, tmp_path / "chats.jsonl", **{"data__collate_fn": usual} | values)
    with pytest.raises(UserError, match=message):
        FinetuneDataModule(settings).prepare_data()
