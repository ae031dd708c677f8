"""Computes a signature that tells one set of pretrained weights from another, without loading them."""

import hashlib
import json
from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError

from vlm_finetune.models.spec import ModelSpec, known_fix
from vlm_finetune.utils.errors import UserError, first_line

_WEIGHT_FILES = [name + index for name in ("model.safetensors", "pytorch_model.bin") for index in ("", ".index.json")]
_SAMPLES, _SAMPLE_BYTES = 256, 4096


def weights_signature(spec: ModelSpec) -> str:
    """Return a hash of a megabyte from each weight file, sampled evenly. This downloads the files if necessary."""
    signature = hashlib.sha256()
    for path in _weight_files(spec):
        size = path.stat().st_size
        signature.update(str(size).encode())
        with path.open("rb") as file:
            for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                file.seek(offset)
                signature.update(file.read(_SAMPLE_BYTES))
    return signature.hexdigest()


def _weight_files(spec: ModelSpec) -> list[Path]:
    """Return the local paths of the model's weight files. Raise `UserError` if they cannot be found or fetched."""
    try:
        files = _fetch_weights(spec)
    except Exception as error:  # the client's network errors share no base class with its HTTP errors
        advice = "Download or save it again." if spec.commit is None else "Check the connection, and try again."
        raise UserError(
            f"Cannot get the weights of {spec.name}: {first_line(error)}\n{known_fix(error, spec.name) or advice}"
        ) from error
    if not files:
        raise UserError(f"Cannot find the weights of {spec.name}: there is no {_WEIGHT_FILES[0]}.")
    return files


def _fetch_weights(spec: ModelSpec) -> list[Path]:
    """Download the weight files if necessary, and return their paths. The list is empty if the model has none."""

    def fetch(name: str) -> Path:
        if spec.commit is None:
            return Path(spec.name, name).resolve(strict=True)
        return Path(hf_hub_download(spec.name, name, revision=spec.commit))

    unreachable = None
    for name in _WEIGHT_FILES:
        try:
            path = fetch(name)
        except LocalEntryNotFoundError as error:  # without the Hub, the cache may still have one of the others
            unreachable = error
        except (RemoteEntryNotFoundError, FileNotFoundError):
            continue
        else:
            if not name.endswith(".index.json"):
                return [path]
            shards = set(json.loads(path.read_bytes())["weight_map"].values())
            return [fetch(shard) for shard in sorted(shards)]
    if unreachable:
        raise unreachable
    return []
