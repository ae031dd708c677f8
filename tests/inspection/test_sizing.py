"""`check --gpu-memory`, for a model of Qwen2.5-VL-7B's size that has no weights."""

import json

import peft
import pytest
import torch
import transformers as hf

from tests.support.data import draw, write_jsonl
from tests.support.families import BUILDERS, save_tiny_causal
from tests.support.runs import make_settings, run_here
from vlm_finetune.commands.check import remedies, sizing
from vlm_finetune.commands.check.shapes import count_parameters
from vlm_finetune.commands.train import failures
from vlm_finetune.utils.errors import RunError


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    """Two layers with the weights and activations of the 7B's 28, which are far quicker to outline."""
    folder = tmp_path_factory.mktemp("large")
    model = BUILDERS["qwen2_vl"](folder / "model")
    (model / "model.safetensors").unlink()
    config = json.loads((model / "config.json").read_text())
    config["text_config"] |= {"hidden_size": 3584, "intermediate_size": 300_000, "vocab_size": 152_064}
    config["text_config"]["max_position_embeddings"] = 32_768
    (model / "config.json").write_text(json.dumps(config))
    images = [draw(folder / f"{seed}.png", seed).name for seed in range(8)]
    question = {"question": "x" * 900, "answer": "A"}
    rows = write_jsonl(folder / "rows.jsonl", [{"image": image, **question} for image in images])
    return ["check", "--model", model, "--dataset", rows, "--rows", 0]


@pytest.fixture
def check(flags, capsys):
    def run(gigabytes, *more):
        status = run_here(*flags, "--json", "--gpu-memory", gigabytes, *more)
        found = json.loads(capsys.readouterr().out)
        assert status == (0 if found["gpu_fit"]["fits"] else 2)
        return found

    return run


def test_a_run_fits_by_the_least_that_it_needs(check):
    found = check(16, "--use-4bit")
    assert (found["device"], found["gpu_fit"]["fits"], found["gpu_fit"]["options"]) == ("cuda", True, [])
    assert found["least_memory_bytes"]["total"] < 16e9 < found["memory_bytes"]["total"]


@pytest.mark.parametrize("fixed", [["--mbs", 8], ["--set", "data.rehearse=false"]])
def test_a_budget_that_a_run_keeps_is_not_lowered(check, fixed):
    found = check(20, "--use-4bit", "--no-gradient-checkpointing", *fixed)
    assert found["least_memory_bytes"] == found["memory_bytes"]
    assert found["gpu_fit"]["options"][0]["flags"][0].startswith("--mbs")


@pytest.mark.parametrize(("gigabytes", "more"), [(20, []), (15, []), (30, ["--full", "--precision", "fp32"])])
def test_each_option_fits_when_its_flags_are_given_and_has_none_to_spare(check, gigabytes, more):
    def following(changes):
        return check(gigabytes, *more, *(f"--set={path}={value}" for path, value in changes.items()))

    options = check(gigabytes, *more)["gpu_fit"]["options"]
    assert options and [bool(each["harms"]) for each in options] == sorted(bool(each["harms"]) for each in options)
    for option in options:
        found = following(option["settings"])
        assert found["gpu_fit"]["fits"] and found["least_memory_bytes"]["total"] == option["least_bytes"]
    _, *rest = options[-1]["settings"].items()
    assert not following(dict(rest))["gpu_fit"]["fits"]


def test_a_sample_of_the_rows_gives_the_estimate_of_a_whole_scan(flags, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sizing, "SAMPLED_ROWS", 2)
    monkeypatch.setattr(remedies, "FEWEST_IMAGE_TOKENS", 8)  # The tiny processor gives an image under 64 tokens.
    image = str(draw(tmp_path / "large.png", 0, (900, 900)))
    rows = [
        {"image": image, "question": "x" * (900 if number == 50 else number), "answer": "A"} for number in range(1, 90)
    ]
    cache = tmp_path / "cache"
    words = [*flags[:3], "--dataset", write_jsonl(tmp_path / "rows.jsonl", rows), "--rows", 0, "--cache-dir", cache]

    def checked(*more):
        assert run_here(*words, "--json", "--gpu-memory", 2, *more) == 2
        return json.loads(capsys.readouterr().out)

    closest = checked()["gpu_fit"]["closest"]
    assert closest["settings"]["model.max_image_tokens"] == 8
    assert len(list(cache.glob("*/*/summary.json"))) == 1
    scanned = checked(*(f"--set={path}={value}" for path, value in closest["settings"].items()))
    assert scanned["least_memory_bytes"]["total"] == closest["least_bytes"]


@pytest.mark.parametrize("full", [False, True])
def test_the_estimate_matches_the_tensors_of_a_real_step(tmp_path, capsys, full):
    folder = save_tiny_causal(tmp_path / "model", "llama", "qwen2_5")
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4, "head_dim": 64}
    config = hf.AutoConfig.from_pretrained(folder, **sizes, num_attention_heads=4, num_key_value_heads=4)
    config.max_position_embeddings = 2048
    model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.save_pretrained(folder)
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"question": "Say it.", "answer": "x y " * 100}])
    method = ["--full"] if full else ["--set=lora.rank=8", "--set=lora.dropout=0"]
    words = ["--model", folder, "--dataset", rows, "--accelerator", "cpu", "--precision", "fp32", "--plain", *method]
    assert run_here("check", *words, "--json", "--rows", 0) == 0
    found = json.loads(capsys.readouterr().out)

    if not full:
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
    weights, saved = {weight.untyped_storage().data_ptr() for weight in model.parameters()}, {}

    def note(tensor):
        if tensor.untyped_storage().data_ptr() not in weights:
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    tokens = torch.ones((1, found["train"]["tokens"]["max"]), dtype=torch.long)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained)
    optimizer.step()
    moments = [optimizer.state[weight][name] for weight in trained for name in ("exp_avg", "exp_avg_sq")]

    estimate = found["memory_bytes"]
    assert estimate["weights"] == sum(weight.nbytes for weight in model.parameters())
    assert estimate["gradients_and_optimizer"] == sum(each.nbytes for each in [*moments, *(w.grad for w in trained)])
    # The estimate also covers the temporary tensors of one layer and of the loss, which autograd does not save.
    assert 1 <= estimate["activations"] / sum(saved.values()) < 1.6


def test_it_says_when_nothing_fits(flags, tmp_path, capsys):
    assert run_here(*flags, "--gpu-memory", 2, "--report", tmp_path / "check.html") == 2
    for text in (" ".join(capsys.readouterr().out.split()), (tmp_path / "check.html").read_text()):
        assert "No flags make it fit" in text and "--use-4bit" in text and "Would fit" not in text


@pytest.mark.parametrize("words", ["0", "-8", "nan", "inf", "24000", "24 --accelerator cpu"])
def test_nonsense_is_refused(flags, words, capsys):
    assert run_here(*flags, "--gpu-memory", *words.split()) == 2
    output = capsys.readouterr()
    assert "--gpu-memory" in output.err and not output.out


@pytest.mark.parametrize(
    ("precision", "has_bf16", "offered"), [("fp32", True, ["bf16"]), ("fp32", False, ["fp16"]), ("bf16", True, [])]
)
def test_out_of_memory_in_fp32_on_a_gpu_offers_16_bits(tiny_model, monkeypatch, precision, has_bf16, offered):
    monkeypatch.setattr(failures, "device_type", lambda _: "cuda")
    monkeypatch.setattr(failures, "bf16_is_fast", lambda _: has_bf16)
    settings = make_settings(tiny_model, "rows", model__precision=precision)
    with pytest.raises(RunError, match="check --gpu-memory") as failure, failures.explained_failures(settings):
        raise torch.OutOfMemoryError("CUDA out of memory.")
    assert [name for name in ("bf16", "fp16") if f"--precision {name}" in str(failure.value)] == offered


@pytest.mark.parametrize(("tied", "count"), [(True, 60_506_624), (False, 60_506_624 + 32_128 * 512)])
def test_a_t5_head_of_its_own_is_counted(tied, count):
    with torch.device("meta"):
        assert count_parameters(hf.T5ForConditionalGeneration(hf.T5Config(tie_word_embeddings=tied))) == (count, count)
