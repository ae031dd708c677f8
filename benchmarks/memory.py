"""Measures memory on a CPU with random models: of loading under FSDP2, of `export`, and of one token's activations.

Each figure of loading and exporting is the growth of a process's resident size, which includes mapped files. This needs
Linux, about 16 GB of memory and 10 GB of disk.
"""

import argparse
import importlib
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from lightning import Callback, Trainer

import vlm_finetune as vf
from benchmarks.random_qwen import MODELS
from vlm_finetune.commands.cli.allocator import suit_allocator
from vlm_finetune.commands.cli.main import main as run_command
from vlm_finetune.commands.doctor.random_qwen import SMALL, save_model, write_rows
from vlm_finetune.training.distributed.fsdp import parameter_bytes

SHAPE_3_GB: dict[str, dict[str, Any]] = {
    "text": {
        **{"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 24, "num_attention_heads": 16},
        "vocab_size": 32_000,
    },
    "tower": SMALL["tower"],
}
METHODS = ("LoRA", "QLoRA", "full")
_GB = 10**9


def resident_bytes(field: str) -> int:
    """Return this process's resident size now (`VmRSS`), or at its peak (`VmHWM`)."""
    lines = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(lines[field].split()[0]) * 1024


class LoadingMeter(Callback):
    """Measures the time and the memory between the hooks that come just before and just after loading."""

    def setup(self, *_: Any, **__: Any) -> None:
        self._before = time.perf_counter(), resident_bytes("VmRSS")

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        seconds, peak = time.perf_counter() - self._before[0], resident_bytes("VmHWM") - self._before[1]
        self.found = {"seconds": seconds, "peak": peak, "held": parameter_bytes(module)}


def settings_for(folder: Path, method: str, ranks: int) -> vf.Settings:
    """Return the settings of one short step on the model in `folder`."""
    settings = vf.Settings()
    model, trainer = settings.model, settings.trainer
    model.name, model.precision, model.max_image_tokens = str(folder / "model"), "bf16", 16
    model.use_4bit, model.full = method == "QLoRA", method == "full"
    trainer.accelerator, trainer.devices, trainer.strategy = "cpu", ranks, "fsdp2" if ranks > 1 else "auto"
    settings.data.dataset, settings.data.gbs, settings.data.mbs = str(folder / "data/rows.jsonl"), 4, 1
    settings.optimizer.name, settings.fast.cache_dir, settings.fast.plain = "sgd", str(folder / "cache"), True
    return settings


def fit(settings: vf.Settings, *callbacks: Callback) -> vf.FinetuneModule:
    """Take one step, and return the module."""
    quiet: dict[str, Any] = dict.fromkeys(["logger", "enable_progress_bar", "enable_checkpointing"], False)
    quiet["enable_model_summary"] = False
    devices, strategy = settings.trainer.devices, vf.make_strategy(settings)
    trainer = Trainer(
        accelerator="cpu", devices=devices, strategy=strategy, max_steps=1, callbacks=list(callbacks), **quiet
    )
    trainer.fit(module := vf.FinetuneModule(settings), vf.FinetuneDataModule(settings))
    return module


def measure_loading(folder: Path, method: str, ranks: int) -> None:
    """Load and train in this process, which is one of the ranks, and write what was measured into `folder`."""
    settings, meter = settings_for(folder, method, ranks), LoadingMeter()
    suit_allocator(settings.trainer)
    module = fit(settings, meter)
    found = meter.found | {"loss": module.latest_metrics["loss"]}
    (folder / f"{method}-{ranks}-{module.global_rank}.json").write_text(json.dumps(found))


def measure_export(folder: Path, precision: str) -> None:
    """Export the adapter in this process, and write what was measured into `folder`."""
    importlib.import_module(vf.export.__module__)  # the libraries do not count
    before, started = resident_bytes("VmRSS"), time.perf_counter()
    with TemporaryDirectory(dir=folder) as output:
        if run_command(["export", str(folder / "adapter"), f"--output={output}", f"--precision={precision}"]):
            sys.exit("The export failed.")
    found = {"seconds": time.perf_counter() - started, "peak": resident_bytes("VmHWM") - before}
    (folder / "export.json").write_text(json.dumps(found))


def in_new_processes(count: int, *arguments: object) -> None:
    """Run this script's `--measure` on `count` new processes."""
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={count}"] if count > 1 else []
    command = [sys.executable, *launcher, "-m", "benchmarks.memory", "--measure", json.dumps(arguments, default=str)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)


def loading_lines(folder: Path, ranks: int) -> Iterator[str]:
    yield "| Method | A rank's weights, GB | Its peak while loading | Seconds | Loss | Loss on one device |"
    for method in METHODS:
        for count in (ranks, 1):
            in_new_processes(count, "loading", folder, method, count)
        found = [json.loads(path.read_text()) for path in folder.glob(f"{method}-{ranks}-*.json")]
        held, peak, seconds, loss = (max(rank[key] for rank in found) for key in ("held", "peak", "seconds", "loss"))
        alone = json.loads((folder / f"{method}-1-0.json").read_text())["loss"]
        yield f"| {method} | {held / _GB:.2f} | {peak / _GB:.2f} | {seconds:.0f} | {loss:.4f} | {alone:.4f} |"


def export_lines(folder: Path) -> Iterator[str]:
    fit(settings_for(folder, "LoRA", 1)).save(folder / "adapter")
    size = sum(path.stat().st_size for path in (folder / "model").glob("*.safetensors"))
    yield f"| Export | Peak, GB | Share of the model's {size / _GB:.2f} GB in bf16 | Seconds |"
    for precision in ("bf16", "fp32"):
        in_new_processes(1, "export", folder, precision)
        found = json.loads((folder / "export.json").read_text())
        yield f"| {precision} | {found['peak'] / _GB:.2f} | {found['peak'] / size:.2f} | {found['seconds']:.0f} |"


def activation_lines(folder: Path, shape: dict[str, Any]) -> Iterator[str]:
    """Count what the middle one of three layers keeps for the backward pass, and multiply it by the real depth."""
    save_model(folder / "model", SMALL | {"text": shape | {"num_hidden_layers": 3, "vocab_size": 1024}})
    write_rows(folder / "data", 1)
    yield "| Layers | MB that a token keeps |"
    for name, takes_shortcuts in (("Stock", False), ("With the shortcuts", True)):
        settings = settings_for(folder, "LoRA", 1)
        settings.fast.plain, settings.fast.shortcuts, settings.data.mbs = False, takes_shortcuts, None
        kept = []
        for image_tokens in (64, 256):  # the difference leaves out what does not grow with the tokens
            settings.model.max_image_tokens = image_tokens
            kept.append(_kept_by_second_layer(fit(settings)))
        (few_bytes, few), (many_bytes, many) = kept
        yield f"| {name} | {(many_bytes - few_bytes) / (many - few) * shape['num_hidden_layers'] / 10**6:.2f} |"


def _kept_by_second_layer(module: vf.FinetuneModule) -> tuple[int, int]:
    """Return the bytes that autograd saves in the second layer during the largest pass, and that pass's tokens."""
    storages: dict[int, int] = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    noting = torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor)
    layer = module.network.base.get_decoder().layers[1]
    batch = module.data.largest_pass(module.data.plan)[0]
    layer.register_forward_pre_hook(lambda *_: noting.__enter__())
    layer.register_forward_hook(lambda *_: noting.__exit__())
    module(batch)
    return sum(storages.values()), batch.inputs["input_ids"].numel()


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    stages = ["loading", "export", "activations"]
    parser.add_argument("--stages", nargs="+", choices=stages, default=stages)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--small", action="store_true", help="Tiny models, for trying the script out")
    parser.add_argument("--measure", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args(words)
    if arguments.measure:
        what, folder, *more = arguments.measure
        (measure_loading if what == "loading" else measure_export)(Path(folder), *more)
        return
    with TemporaryDirectory() as name:
        folder = Path(name)
        if {"loading", "export"} & set(arguments.stages):
            save_model(folder / "model", SMALL if arguments.small else SHAPE_3_GB)
            write_rows(folder / "data", 2)
        tables = {
            "loading": loading_lines(folder, arguments.ranks),
            "export": export_lines(folder),
            "activations": activation_lines(
                folder / "wide", SMALL["text"] if arguments.small else MODELS["Qwen2.5-VL-7B"].text
            ),
        }
        for stage in arguments.stages:
            for line in tables[stage]:
                print(line, flush=True)


if __name__ == "__main__":
    main()
