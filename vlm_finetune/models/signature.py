"""Computes a signature that tells one set of pretrained weights from another, without loading them."""

import hashlib

from vlm_finetune.models.spec import ModelSpec
from vlm_finetune.models.weight_files import weight_files

_SAMPLES, _SAMPLE_BYTES = 256, 4096


def weights_signature(spec: ModelSpec) -> str:
    """Return a hash of a megabyte from each weight file, sampled evenly. This downloads the files if necessary."""
    signature = hashlib.sha256()
    for path in weight_files(spec):
        size = path.stat().st_size
        signature.update(str(size).encode())
        with path.open("rb") as file:
            for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                file.seek(offset)
                signature.update(file.read(_SAMPLE_BYTES))
    return signature.hexdigest()
