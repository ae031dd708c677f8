"""Runs the stages of `benchmarks.gpu` that train a random model: the gradient check, the benchmark and the 7B shape."""

import argparse
import io
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import mkdtemp

import torch
from safetensors.torch import load_file

from benchmarks import versus_trl
from benchmarks.random_qwen import save_published, write_receipts
from vlm_finetune.commands.cli.main import main as run_command
from vlm_finetune.commands.doctor.random_qwen import write_rows
from vlm_finetune.models.devices import device_type, free_memory

IMAGE_TOKENS = 256
ORDINARY_ROWS = 128
MOST_ERROR = 2
"""How many times the stock bf16 gradient's error the fast path may have."""

# One step of plain SGD at a rate of 1 subtracts each gradient from its weight, so the change is the gradient.
# The adapter starts at random values, because with zeros in B the matrices A would get no gradient.
_ONE_STEP = ["--max-steps=1", "--lr=1", "--disable-ckpt"]
_SETTINGS = ["optimizer.name=sgd", "trainer.gradient_clip_val=0", "lora.init_lora_weights=false", "data.workers=0"]


def check_gradients(job: list[str], folder: Path) -> None:
    """Compare the stock and the fast bf16 gradients with the stock fp32 gradient.

    Exit with an error if the fast path is too far off, or if the start-up comparison switched any of it off.
    """

    def adapter(name: str, *flags: str) -> torch.Tensor:
        """Train for one step with these flags, and return the adapter's weights as one flat tensor."""
        run = [f"--output-dir={folder / name}", f"--cache-dir={folder / 'cache'}", *(f"--set={s}" for s in _SETTINGS)]
        if run_command([*job, *_ONE_STEP, *run, *flags]):
            sys.exit(f"The run with {' '.join(flags)} failed.")
        free_memory()
        weights = load_file(folder / name / "adapter" / "adapter_model.safetensors")
        return torch.cat([weights[key].flatten() for key in sorted(weights)])

    start = adapter("start", "--lr=0", "--gbs=1", "--plain")
    exact = start - adapter("exact", "--precision=fp32", "--plain", "--mbs=2")
    stock = start - adapter("stock", "--precision=bf16", "--plain")
    fast = start - adapter("fast", "--precision=bf16")
    stock_error, fast_error = (((grads - exact).norm() / exact.norm()).item() for grads in (stock, fast))
    print(f"\nRelative gradient error in bf16: {stock_error:.2e} with --plain, {fast_error:.2e} on the fast path")
    summary = json.loads((folder / "fast" / "summary.json").read_text())
    off = summary["fast_path_off"] | summary["shortcuts_off"]
    if off:
        sys.exit(f"The start-up comparison switched these off: {off}")
    if not fast_error <= MOST_ERROR * stock_error:
        sys.exit(f"The fast path's error is more than {MOST_ERROR} times that of the stock pass.")


def train_large(folder: Path, device: str, small: bool) -> None:
    """Train a model of the 7B shape with LoRA and with QLoRA, and print each run's memory beside `check`'s estimate."""
    model = _large_model(folder, device, small)
    job = [f"--model={model}", f"--dataset={write_rows(folder / 'large-data', 4)}", "--gbs=4", "--max-steps=3"]
    lines = []
    for name, flags in (("LoRA", job), ("QLoRA", [*job, "--use-4bit"])):
        free_memory()
        with redirect_stdout(io.StringIO()) as printed:
            run_command(["check", *flags, "--json", "--rows=0"])
        estimate = json.loads(printed.getvalue())["memory_bytes"]["total"] / 10**9
        if run_command([*flags, f"--output-dir={folder / name}", "--disable-ckpt", "--set=data.workers=0"]):
            sys.exit(f"The {name} run failed.")
        summary = json.loads((folder / name / "summary.json").read_text())
        lines.append(
            f"{name}: {summary['peak_memory_gb']:.1f} GB at the peak, {estimate:.1f} estimated, "
            f"{summary['checkpointed_layers']} layers checkpointed, {summary['train_seconds']:.1f} s for 3 steps."
        )
    print("\n" + " ".join(lines))


def time_ordinary_case(folder: Path, device: str, small: bool, flags: list[str]) -> None:
    """Time one epoch of the 7B shape against TRL, on rows that each have their own image of 1,024 tokens."""
    rows = write_receipts(folder / "receipts", 4 if small else ORDINARY_ROWS)
    job = [f"--model={_large_model(folder, device, small)}", f"--dataset={rows}", "--max-image-tokens=1024"]
    versus_trl.main([*job, "--epochs=1", "--gbs=4", *flags])  # without checkpointing, TRL has room for few rows


def _large_model(folder: Path, device: str, small: bool) -> Path:
    """Return the folder of a random Qwen2.5-VL-7B, and make it if no earlier stage has."""
    model = folder / "large"
    if not model.exists():
        save_published("Qwen2.5-VL-7B", Path(mkdtemp(dir=folder)), device, small).rename(model)
        free_memory()
    return model


def _inputs(folder: Path, device: str, small: bool, images: int) -> Path:
    """Return the folder with the random model and its rows, and make it if no earlier stage has.

    The folder gets its name only when it is complete, so a stage that is stopped leaves no half-made inputs.
    """
    inputs = folder / "inputs"
    if not inputs.exists():
        unfinished = Path(mkdtemp(dir=folder))
        save_published("Qwen2-VL-2B", unfinished / "model", device, small)
        write_rows(unfinished / "data", images)
        unfinished.rename(inputs)
        free_memory()
    return inputs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=["gradients", "benchmark", "large", "ordinary"])
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--images", type=int, required=True)
    parser.add_argument("--gbs", type=int, required=True)
    parser.add_argument("--small", action="store_true")
    arguments, others = parser.parse_known_args()
    device = device_type("auto")
    if device != "cuda" and not arguments.small:
        sys.exit("torch sees no GPU. To try the script on a CPU, pass --small --images 4.")
    if arguments.stage == "large":
        train_large(arguments.folder, device, arguments.small)
        return
    workers = [] if device == "cuda" else ["--trl-workers=2"]
    against_trl = [*workers, "--precision=auto", "--repeats=1", "--cases", "--trl-liger-only", *others]
    if arguments.stage == "ordinary":
        time_ordinary_case(arguments.folder, device, arguments.small, against_trl)
        return
    inputs = _inputs(arguments.folder, device, arguments.small, arguments.images)
    job = [f"--model={inputs / 'model'}", f"--dataset={inputs / 'data' / 'rows.jsonl'}"]
    job += [f"--max-image-tokens={IMAGE_TOKENS}", f"--gbs={arguments.gbs}"]
    if arguments.stage == "gradients":
        check_gradients(job, arguments.folder)
    else:
        versus_trl.main([*job, *against_trl])


if __name__ == "__main__":
    main()
