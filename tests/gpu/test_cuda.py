"""What only a GPU can show. These download nothing."""

import warnings

import numpy as np
import pytest
import torch
from lightning import Callback

from tests.support.data import draw, write_jsonl
from tests.support.families import BUILDERS
from tests.support.reference import relative_error
from tests.support.runs import assert_same_run, make_settings, run_here, run_process, train_flags
from tests.support.steps import one_step, quiet_trainer
from vlm_finetune import FinetuneDataModule, FinetuneModule
from vlm_finetune.engine.fast_path import PARTS
from vlm_finetune.engine.tree.attention import TreeLayout, tree_attention
from vlm_finetune.engine.tree.prefix_tree import build_tree
from vlm_finetune.engine.tree.varlen import has_varlen_kernel

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GPU = torch.device("cuda", 0)


@pytest.fixture
def ampere():
    if not has_varlen_kernel(GPU, torch.bfloat16):
        pytest.skip("needs compute capability 8.0")


@pytest.fixture(autouse=True)
def exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def on_gpu(model, dataset, precision, **values):
    return make_settings(model, dataset, trainer__accelerator="gpu", model__precision=precision, **values)


@pytest.mark.parametrize("window", [None, 50])
def test_varlen_kernel_equals_masked_attention(ampere, window):
    tree = build_tree(
        [np.array([image] * 300 + [question] * 7 * question) for image in (-1, -2) for question in (1, 2, 30)]
    )
    torch.manual_seed(0)
    states = [torch.randn(1, heads, len(tree), 128, device=GPU).bfloat16() for heads in (12, 2, 2)]

    def attend(dtype, varlen):
        inputs = [each.to(dtype).detach().requires_grad_() for each in states]
        layout = TreeLayout(tree, np.zeros(len(tree), dtype=bool), lambda sliding: False, GPU, varlen)
        output = tree_attention(None, *inputs, None, tree_layout=layout, sliding_window=window)[0]
        return output, *torch.autograd.grad(output.float().sin().sum(), inputs)

    for found, expected in zip(attend(torch.bfloat16, True), attend(torch.float32, False), strict=True):
        assert relative_error(found.float(), expected) < 2e-2


def test_run_equals_that_on_a_cpu(tiny_model, dataset, tmp_path):
    assert run_here(*train_flags(tiny_model, dataset, tmp_path / "cpu")) == 0
    assert run_here(*train_flags(tiny_model, dataset, tmp_path / "gpu", "--accelerator", "gpu")) == 0
    assert_same_run(tmp_path / "gpu", tmp_path / "cpu")


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_two_gpus_equal_one(tiny_model, dataset, tmp_path, strategy):
    for count, more in ((1, []), (2, ["--strategy", strategy])):
        words = train_flags(
            tiny_model, dataset, tmp_path / str(count), "--accelerator", "gpu", "--devices", count, *more
        )
        assert run_process(*words, NVIDIA_TF32_OVERRIDE="0").returncode == 0
    assert_same_run(tmp_path / "2", tmp_path / "1")


@pytest.mark.parametrize("name", ["idefics3", "qwen2_vl", "qwen3_vl", "llava", "gemma3"])
def test_bf16_takes_every_shortcut_and_errs_as_little_as_the_stock_pass(ampere, dataset, tmp_path, name):
    """Gemma 3 attends by masks all the same, as its rows have images."""
    model = BUILDERS[name](tmp_path / "model")
    runs = [("fp32", True), ("bf16", True), ("bf16", False)]
    steps = [one_step(on_gpu(model, dataset, precision, fast__plain=plain)) for precision, plain in runs]
    exact, stock, fast = (torch.cat([each.flatten() for each in gradients.values()]) for _, gradients in steps)
    path = steps[-1][0].network.path
    assert (path.on, path.dropped, path.taken[-2:]) == (list(PARTS), {}, ["tower_batches", "varlen_attention"])
    assert relative_error(fast, exact) < 2 * relative_error(stock, exact)


class Waits(Callback):
    """Where the host waited for the device, from the start of the second epoch's second step to that of its third."""

    def on_train_batch_start(self, trainer, module, batch, number):
        if (trainer.current_epoch, number) == (1, 1):
            self.catcher = warnings.catch_warnings(record=True)
            self.warnings = self.catcher.__enter__()
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
        elif (trainer.current_epoch, number) == (1, 2):
            torch.cuda.set_sync_debug_mode("default")
            self.catcher.__exit__(None, None, None)
            self.places = [
                (each.filename, each.lineno) for each in self.warnings if "synchronizing CUDA" in str(each.message)
            ]


def test_step_over_stored_features_waits_once(ampere, dataset, tmp_path):
    settings, waits = on_gpu(BUILDERS["qwen2_vl"](tmp_path), dataset, "bf16", data__gbs=4, data__mbs=2), Waits()
    trainer = quiet_trainer(accelerator="gpu", devices=1, max_epochs=2, callbacks=[waits])
    trainer.fit(FinetuneModule(settings), FinetuneDataModule(settings))
    assert len(waits.places) == 1, waits.places


def test_budget_shrinks_to_a_device_that_is_nearly_full(tmp_path):
    model = BUILDERS["idefics3"](tmp_path / "model")
    image = draw(tmp_path / "0.png", 0).name
    rows = [{"image": image, "question": str(number), "answer": "x" * 400} for number in range(64)]
    settings = on_gpu(model, write_jsonl(tmp_path / "rows.jsonl", rows), "fp32", data__gbs=64, lora__rank=4096)
    one_step(settings)  # the libraries' own work space is taken first
    torch.cuda.empty_cache()
    ballast = torch.empty(torch.cuda.mem_get_info(GPU)[0] - 10**9, dtype=torch.uint8, device=GPU)
    module = FinetuneModule(settings)
    quiet_trainer(accelerator="gpu", devices=1, max_steps=2).fit(module, data := FinetuneDataModule(settings))
    del ballast
    torch.cuda.empty_cache()
    assert 1000 < data.plan.pass_tokens < 8192
