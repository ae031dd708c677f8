"""Counts the work that can keep a GPU waiting, on a thin model of full depth: for one step, and for one new token.

The step has one row with a new image. Without a GPU, `--fake-gpu` takes the GPU's branches on fake tensors.
"""

import argparse
import importlib
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from lightning import Callback, Trainer
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import vlm_finetune as vf
from benchmarks.random_qwen import MODELS, write_receipts
from vlm_finetune.engine.generation.generator import Generator, Sampling
from vlm_finetune.models.devices import device_type
from vlm_finetune.utils.isolation import isolated

COLUMNS = ("Operations", "Attention calls", "Waits", "Collectives", "Element-wise MB")
_PRODUCTS = {"mm", "addmm", "addmm_", "bmm", "convolution"}
_FREE = {"_unsafe_view", "empty", "empty_like", "empty_strided", "new_empty", "lift_fresh", "wait_tensor"}
_ATTENTION_WORDS = ("attention", "attn")


class Counting(TorchDispatchMode):
    """Counts the operations on a kind of device inside the block. Views and allocations start no kernel."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self.device, self.totals, self.by_name = device, Counter[str](), Counter[str]()
        self.is_paused = False

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = function(*args, **kwargs or {})
        name = function.overloadpacket.__name__
        if self.is_paused or function.is_view or function.namespace == "prim" or name in _FREE:
            return output
        tensors = [leaf for leaf in tree_leaves((args, kwargs, output)) if torch.is_tensor(leaf)]
        if any(tensor.device.type == self.device for tensor in tensors):
            self.by_name[name] += 1
            self.totals["Operations"] += 1
            if any(word in name for word in _ATTENTION_WORDS):
                self.totals["Attention calls"] += 1
            elif "c10d" in function.namespace:
                self.totals["Collectives"] += 1
            elif name not in _PRODUCTS:
                self.totals["Element-wise MB"] += sum(tensor.numel() * tensor.itemsize for tensor in tensors)
        return output


class WholeAttention(TorchFunctionMode):
    """Counts SDPA without gradients as the one kernel that it is. On fake tensors, torch would take it apart."""

    def __init__(self, counts: Counting) -> None:
        super().__init__()
        self._counts = counts

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not torch.nn.functional.scaled_dot_product_attention or torch.is_grad_enabled():
            return function(*args, **kwargs or {})
        self._counts.totals.update(["Operations", "Attention calls"])
        self._counts.is_paused = True
        output = function(*args, **kwargs or {})
        self._counts.is_paused = False
        return output


@contextmanager
def counting(device: str) -> Iterator[Counting]:
    """Count the block's operations and, on a GPU, how often the host waits for it."""
    with warnings.catch_warnings(record=True, action="always") as caught, Counting(device) as counts:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("warn")
        with WholeAttention(counts):
            yield counts
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")
    counts.totals["Waits"] = sum("synchronizing" in str(warning.message) for warning in caught or ())
    counts.totals["Element-wise MB"] //= 10**6


class Meter(Callback):
    """Counts the second step, and then the second token of an answer."""

    def __init__(self, device: str) -> None:
        self._device = device
        self.found: dict[str, Counting] = {}

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        self._block = counting(self._device)
        self.found["A step"] = self._block.__enter__()

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        self._block.__exit__(None, None, None)
        if trainer.global_step == trainer.max_steps and module.network.path.decodes:
            generator = Generator(module.network)
            generator.submit(module.data.splits[0].rows()[0], Sampling(max_new_tokens=8))
            with module.network.gathered.while_generating(module.device):
                generator.advance()
                with counting(self._device) as self.found["A token"]:
                    generator.advance()


def count(
    folder: Path, device: str, precision: Any, image_tokens: int, is_plain: bool, strategy: Any = "auto"
) -> dict[str, Counting]:
    """Train the model in `folder` for two steps, and return the counts. A `strategy` gets two ranks with a row each."""
    settings, meter = vf.Settings(), Meter(device)
    settings.model.name, settings.model.precision = str(folder / "model"), precision
    settings.model.max_image_tokens, settings.data.dataset = image_tokens, str(folder / "data/rows.jsonl")
    ranks = 1 if strategy == "auto" else 2
    settings.trainer.strategy, settings.trainer.devices = strategy, ranks
    settings.data.gbs, settings.data.workers, settings.data.rehearse = ranks, 0, False
    settings.trainer.accelerator = accelerator = "gpu" if device == "cuda" else "cpu"
    settings.fast.cache_gb = 0  # so that each image is new
    settings.fast.plain, settings.trainer.max_epochs = is_plain, 1
    quiet: dict[str, Any] = dict.fromkeys(["logger", "enable_progress_bar", "enable_checkpointing"], False)
    quiet["enable_model_summary"] = False
    quiet["strategy"] = vf.make_strategy(settings)
    trainer = Trainer(accelerator=accelerator, devices=ranks, max_steps=2, callbacks=[meter], **quiet)
    trainer.fit(module := vf.FinetuneModule(settings), vf.FinetuneDataModule(settings))
    if not is_plain and module.network.path.off | module.network.path.dropped:
        raise SystemExit(f"A part of the fast path was switched off: {module.network.path}")
    return meter.found if trainer.is_global_zero else {}


@contextmanager
def fake_gpu() -> Iterator[None]:
    """Give this process the fake GPU of the tests. This cannot be undone."""
    fake = importlib.import_module("tests.support.fake_cuda")
    fake.pytest_configure()
    with fake.FAKE_GPU:
        yield


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="Qwen2.5-VL-7B")
    parser.add_argument("--max-image-tokens", type=int, default=512)
    parser.add_argument("--precision", choices=["bf16", "fp16", "fp32"], default="bf16")
    parser.add_argument("--plain", action="store_true", help="Count the stock forward pass")
    parser.add_argument("--strategy", choices=["ddp", "fsdp2"], default="auto", help="Count on one of two ranks")
    parser.add_argument("--fake-gpu", action="store_true")
    parser.add_argument("--by-name", action="store_true", help="List the operations too")
    arguments = parser.parse_args(words)
    with TemporaryDirectory() as name, isolated(False):
        folder = Path(name)
        MODELS[arguments.model].thin().save(folder / "model")
        write_receipts(folder / "data", 4)
        with fake_gpu() if arguments.fake_gpu else nullcontext():
            options = arguments.precision, arguments.max_image_tokens, arguments.plain, arguments.strategy
            found = count(folder, device_type("auto"), *options)
    if found:
        print("| | " + " | ".join(COLUMNS) + " |")
    for title, counts in found.items():
        print(f"| {title} | " + " | ".join(f"{counts.totals[column]:,}" for column in COLUMNS) + " |")
        if arguments.by_name:
            print(", ".join(f"{name} {number}" for name, number in counts.by_name.most_common()))


if __name__ == "__main__":
    main()
