"""Models of published sizes without weights, and the manual's table of the flags that each needs on a GPU.

`python -m tests.support.published_shapes` rewrites that table.
"""

import io
import json
import re
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support.data import draw, write_jsonl
from tests.support.families import BUILDERS
from tests.support.runs import ROOT, run_here

PAGE = ROOT / "docs" / "model-sizes.md"
GPU_GIGABYTES = (16, 24, 80)


def _text(width, inner, layers, heads, key_heads, vocabulary, **more):
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": vocabulary}
    attention = {"num_attention_heads": heads, "num_key_value_heads": key_heads, "max_position_embeddings": 32_768}
    return sizes | attention | more


def _qwen25(width, inner, layers, heads, key_heads, tower_inner):
    text = _text(width, inner, layers, heads, key_heads, 152_064, layer_types=["full_attention"] * layers)
    tower = {"depth": 32, "hidden_size": 1280, "intermediate_size": tower_inner, "num_heads": 16}
    return "qwen2_5_vl", text, tower | {"out_hidden_size": width, "patch_size": 14}


def _qwen3(family, width, inner, layers, key_heads, **experts):
    text = _text(width, inner, layers, 32, key_heads, 151_936, head_dim=128, **experts)
    tower = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "out_hidden_size": width}
    patches = {"patch_size": 16, "num_position_embeddings": 2304, "deepstack_visual_indexes": [8, 16, 24]}
    return family, text, tower | patches


def _mllama(width, inner, layers, heads):
    text = _text(width, inner, layers, heads, 8, 128_256, cross_attention_layers=list(range(3, layers, 5)))
    tower = {"hidden_size": 1280, "intermediate_size": 5120, "num_hidden_layers": 32, "num_global_layers": 8}
    outputs = {"intermediate_layers_indices": [3, 7, 15, 23, 30], "vision_output_dim": 7680}
    return "mllama", text, tower | outputs | {"attention_heads": 16, "image_size": 560, "patch_size": 14}


_EXPERTS = {"num_experts": 128, "num_local_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
SHAPES = {
    "Qwen2.5-VL-7B": _qwen25(3584, 18_944, 28, 28, 4, 3420),
    "Qwen3-VL-8B": _qwen3("qwen3_vl", 4096, 12_288, 36, 8),
    "Llama-3.2-11B-Vision": _mllama(4096, 14_336, 40, 32),
    "Qwen3-VL-30B-A3B": _qwen3("qwen3_vl_moe", 2048, 6144, 48, 4, **_EXPERTS),
    "Qwen2.5-VL-32B": _qwen25(5120, 27_648, 64, 40, 8, 3456),
    "Qwen2.5-VL-72B": _qwen25(8192, 29_568, 80, 64, 8, 3456),
    "Llama-3.2-90B-Vision": _mllama(8192, 28_672, 100, 64),
}


def save_outline(name, folder):
    """The config and the image processor have the published sizes. The tokenizer is the tiny model's."""
    family, text, tower = SHAPES[name]
    BUILDERS[family](folder)
    (folder / "model.safetensors").unlink()
    config, processor = (json.loads((folder / f"{file}.json").read_text()) for file in ("config", "processor_config"))
    config["text_config"] |= text | {"tie_word_embeddings": False}
    config["vision_config"] |= tower
    config["tie_word_embeddings"] = False
    if family == "mllama":
        processor["image_processor"]["size"] = {"height": 560, "width": 560}
    else:
        processor["image_processor"] |= {"patch_size": tower["patch_size"], "max_pixels": 4096**2}
    for file, content in (("config", config), ("processor_config", processor)):
        (folder / f"{file}.json").write_text(json.dumps(content))
    return folder


def write_rows(folder):
    """Each row has an image that fills the budget, and about a hundred tokens of text."""
    images = [draw(folder / f"{seed}.png", seed, (1100, 1100)).name for seed in range(2)]
    return write_jsonl(
        folder / "rows.jsonl", [{"image": name, "question": "x" * 60, "answer": "x" * 30} for name in images]
    )


def checked(model, rows, *flags):
    with redirect_stdout(io.StringIO()) as printed:
        run_here("check", "--model", model, "--dataset", rows, "--json", "--rows", 0, *flags)
    return json.loads(printed.getvalue())


def _cell(fit):
    """The flags for as few GPUs as possible and, if those change the loss, the flags that do not."""
    if fit["fits"]:
        return "none" + (f" ({fit['checkpointed_layers']} layers checkpointed)" if fit["checkpointed_layers"] else "")
    fewest = min(fit["options"], key=lambda option: option["settings"].get("trainer.devices", 1), default=None)
    if fewest is None:
        return "does not fit on 8"
    options = [fewest] if fewest is fit["options"][0] else [fit["options"][0], fewest]
    return ", or ".join(f"`{' '.join(option['flags'])}`" for option in options)


def table(folder):
    rows = write_rows(folder)
    yield "| Model | " + " | ".join(f"{size} GB" for size in GPU_GIGABYTES) + " |"
    yield "| --- |" + " --- |" * len(GPU_GIGABYTES)
    for name in SHAPES:
        model = save_outline(name, folder / name)
        cells = (_cell(checked(model, rows, "--gpu-memory", size)["gpu_fit"]) for size in GPU_GIGABYTES)
        yield f"| {name} | {' | '.join(cells)} |"


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        lines = "".join(f"{line}\n" for line in table(Path(scratch)))
    PAGE.write_text(re.sub(r"^\| Model \| 16 GB.*\n(\|.*\n)*", lines, PAGE.read_text(), count=1, flags=re.MULTILINE))
