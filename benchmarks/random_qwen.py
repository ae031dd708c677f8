"""Saves random models with the published widths of Qwen's models, and rows that are like receipts to train them on.

A slice has four layers and four tower blocks, so that a CPU can time it. A thin model has the full depth and small
widths, so that its operations can be counted. As a script, this saves a slice and its rows.
"""

import argparse
import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from vlm_finetune.commands.doctor.random_qwen import WORDS, save_model

SLICE_DEPTH = 4
_TEXT_WORDS = {"question": 16, "answer": 50}
_HEAD_SIZE = 128


@dataclass(frozen=True)
class Published:
    """Contains the sizes of a published model."""

    model_type: str
    text: dict[str, Any]
    tower: dict[str, Any]

    def save(self, folder: Path, device: str = "cpu") -> Path:
        """Save a random model of these sizes in `folder`, and return the folder."""
        return save_model(folder, {"text": self.text, "tower": self.tower}, device, self.model_type)

    def sliced(self, depth: int = SLICE_DEPTH) -> "Published":
        """Return the sizes with `depth` layers and blocks. The special blocks come last."""
        special = {
            name: list(range(depth))[-count:]
            for name, count in (("fullatt_block_indexes", 1), ("deepstack_visual_indexes", 3))
            if name in self.tower
        }
        text = self.text | {"num_hidden_layers": depth}
        return Published(self.model_type, text, self.tower | special | {"depth": depth})

    def thin(self) -> "Published":
        """Return the sizes with the full depth, and with widths at which a pass takes almost no time."""
        text = {"hidden_size": 2 * _HEAD_SIZE, "intermediate_size": 64, "num_attention_heads": 2}
        text |= {"num_key_value_heads": 1, "vocab_size": 1024}
        tower = {name: 32 for name in ("embed_dim", "hidden_size", "intermediate_size") if name in self.tower}
        return Published(self.model_type, self.text | text, self.tower | tower | {"num_heads": 2})


def save_published(name: str, folder: Path, device: str, small: bool) -> Path:
    """Save a random model of `MODELS` at its full size or, for trying a script out, as a tiny one."""
    return (MODELS[name].thin().sliced(2) if small else MODELS[name]).save(folder, device)


def _text(width: int, inner: int, layers: int, heads: int, key_heads: int, vocabulary: int) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": vocabulary}
    return sizes | {"num_attention_heads": heads, "num_key_value_heads": key_heads}


def _tower(width: int, inner: int, depth: int, **special: list[int]) -> dict[str, Any]:
    return {"hidden_size": width, "intermediate_size": inner, "depth": depth, "num_heads": 16, **special}


_WINDOWED_TOWER = _tower(1280, 3420, 32, fullatt_block_indexes=[7, 15, 23, 31])
MODELS = {
    "Qwen2-VL-2B": Published(
        "qwen2_vl", _text(1536, 8960, 28, 12, 2, 151_936), {"depth": 32, "embed_dim": 1280, "num_heads": 16}
    ),
    "Qwen2.5-VL-3B": Published("qwen2_5_vl", _text(2048, 11_008, 36, 16, 2, 151_936), _WINDOWED_TOWER),
    "Qwen2.5-VL-7B": Published("qwen2_5_vl", _text(3584, 18_944, 28, 28, 4, 152_064), _WINDOWED_TOWER),
    "Qwen3-VL-2B": Published(
        "qwen3_vl", _text(2048, 6144, 28, 16, 8, 151_936), _tower(1024, 4096, 24, deepstack_visual_indexes=[5, 11, 17])
    ),
}


def write_receipts(folder: Path, count: int) -> Path:
    """Write rows that each have their own tall image and about 75 tokens of text. Return the JSONL file's path."""
    rng = random.Random(0)
    folder.mkdir(parents=True)
    with (folder / "rows.jsonl").open("w") as file:
        for number in range(count):
            size = rng.randint(600, 1000), rng.randint(1500, 2200)
            Image.frombytes("RGB", (16, 16), rng.randbytes(768)).resize(size).save(folder / f"{number}.jpg")
            texts = {name: " ".join(rng.choices(WORDS, k=words)) for name, words in _TEXT_WORDS.items()}
            file.write(json.dumps({"image": f"{number}.jpg", **texts}) + "\n")
    return folder / "rows.jsonl"


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=MODELS)
    parser.add_argument("folder", type=Path, help="A new folder, which gets model/ and data/rows.jsonl")
    parser.add_argument("--rows", type=int, default=16)
    parser.add_argument("--depth", type=int, default=SLICE_DEPTH, help="The number of layers, and of tower blocks")
    arguments = parser.parse_args(words)
    write_receipts(arguments.folder / "data", arguments.rows)
    MODELS[arguments.name].sliced(arguments.depth).save(arguments.folder / "model")


if __name__ == "__main__":
    main()
