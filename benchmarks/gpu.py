"""The GPU check, which downloads nothing: the fast path against the stock pass in bf16, then our time against TRL's."""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import load_file

from benchmarks import versus_trl
from benchmarks.random_qwen import IMAGE_TOKENS, save_model, write_rows
from vlm_finetune.models.precision import device_type

MOST_ERROR = 2
"""How many times the stock bf16 gradient's error the fast path may have."""

# One step of plain SGD at a rate of 1 takes each gradient from its weight. A random adapter gives all of them one.
_ONE_STEP = ["--max-steps=1", "--lr=1", "--disable-ckpt"]
_SETTINGS = ["optimizer.name=sgd", "trainer.gradient_clip_val=0", "lora.init_lora_weights=false"]


def check_gradients(job: list[str], folder: Path) -> None:
    """Both bf16 gradients are held against the stock one in fp32."""

    def adapter(name: str, *flags: str) -> torch.Tensor:
        run = [f"--output-dir={folder / name}", f"--cache-dir={folder / 'cache'}", *(f"--set={s}" for s in _SETTINGS)]
        subprocess.run([sys.executable, "-m", "vlm_finetune", *job, *_ONE_STEP, *run, *flags], check=True)
        weights = load_file(folder / name / "adapter" / "adapter_model.safetensors")
        return torch.cat([weights[key].flatten() for key in sorted(weights)])

    start = adapter("start", "--lr=0", "--gbs=1", "--plain")
    exact = start - adapter("exact", "--precision=fp32", "--plain", "--mbs=2")
    stock = start - adapter("stock", "--precision=bf16", "--plain")
    fast = start - adapter("fast", "--precision=bf16")
    stock_error, fast_error = (((each - exact).norm() / exact.norm()).item() for each in (stock, fast))
    print(f"\nRelative gradient error in bf16: {stock_error:.2e} with --plain, {fast_error:.2e} on the fast path")
    summary = json.loads((folder / "fast" / "summary.json").read_text())
    if off := summary["fast_path_off"] | summary["shortcuts_off"]:
        sys.exit(f"The start-up comparison switched these off: {off}")
    if not fast_error <= MOST_ERROR * stock_error:
        sys.exit(f"The fast path's error is more than {MOST_ERROR} times that of the stock pass.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to benchmarks.versus_trl.")
    parser.add_argument("--images", type=int, default=256)
    parser.add_argument("--gbs", type=int, default=16)
    parser.add_argument("--small", action="store_true", help="A shrunken model, with which a CPU will do")
    parser.add_argument("--check-only", action="store_true", help="Leave the timing out")
    arguments, others = parser.parse_known_args()
    device = device_type("auto")
    if device != "cuda" and not arguments.small:
        sys.exit("torch sees no GPU. To try the script on a CPU, pass --small --images 4.")
    with TemporaryDirectory() as name:
        folder = Path(name)
        model, rows = (
            save_model(folder / "model", device, arguments.small),
            write_rows(folder / "data", arguments.images),
        )
        torch.cuda.empty_cache()
        job = [f"--model={model}", f"--dataset={rows}", f"--max-image-tokens={IMAGE_TOKENS}", f"--gbs={arguments.gbs}"]
        check_gradients(job, folder)
        if not arguments.check_only:
            versus_trl.main(
                [*job, "--repeats=1", "--cases", *(["liger", "compile"] if device == "cuda" else []), *others]
            )


if __name__ == "__main__":
    main()
