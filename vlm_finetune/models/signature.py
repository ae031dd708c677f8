"""Tells one set of pretrained weights from another without loading them."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

from transformers.utils import cached_file

from vlm_finetune.config.model import ModelSettings
from vlm_finetune.errors import UserError
from vlm_finetune.models.spec import ModelSpec, loading_errors

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_SAMPLES, _SAMPLE_BYTES = 256, 4096


def weights_signature(spec: ModelSpec, settings: ModelSettings) -> str:
    """A hash of a megabyte from each weight file, spread evenly over it. It downloads the files if need be."""
    signature = hashlib.sha256()
    for path in _weight_files(spec, settings):
        size = path.stat().st_size
        signature.update(str(size).encode())
        with path.open("rb") as file:
            for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                file.seek(offset)
                signature.update(file.read(_SAMPLE_BYTES))
    return signature.hexdigest()


def _weight_files(spec: ModelSpec, settings: ModelSettings) -> list[Path]:
    def fetch(name: str) -> Path:
        return Path(cached_file(spec.name, name, revision=settings.revision))

    for name in _WEIGHT_FILES:
        with suppress(OSError):
            return [fetch(name)]
        try:
            shards = json.loads(fetch(f"{name}.index.json").read_text(encoding="utf-8"))["weight_map"].values()
        except OSError:
            continue
        with loading_errors(settings.name):
            return [fetch(shard) for shard in sorted(set(shards))]
    raise UserError(f"Cannot find or download the weights of {settings.name}: there is no {_WEIGHT_FILES[0]}.")
