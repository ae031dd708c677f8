"""Remembers the start-up comparison's verdicts in the cache folder, one small file each."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from vlm_finetune.engine.fast_path import FastPath
from vlm_finetune.engine.network import Network
from vlm_finetune.engine.self_check.conditions import conditions_of
from vlm_finetune.engine.self_check.probe import Agree
from vlm_finetune.engine.self_check.verify import FAILS
from vlm_finetune.utils.files import fingerprint, write_atomically


def remembered(
    folder: Path, network: Network, wanted: FastPath, asked: Any, agree: Agree, compare: Callable[[], FastPath]
) -> FastPath:
    """What `compare` gives. It is spared only where every rank has the same verdict, since ranks compare together.

    `asked` is what else the verdict depends on, beside the network, the machine and `wanted`.
    """
    entry = _entry(folder, network, wanted, asked)
    known = _read(entry) if entry else None
    # The errors have a line of their own, since ranks that agree on the verdict have measured different shards.
    decision, _, errors = (known or "").partition("\n")
    first = agree(decision or None)
    if not agree(None if errors and decision == first else "a miss"):
        off, shortcuts, dropped = json.loads(decision)
        path = replace(wanted, off=off, shortcuts=tuple(shortcuts), dropped=dropped)
        return replace(path, errors=json.loads(errors), is_remembered=True)
    path = compare()
    # An exception may come from the moment, as a lack of memory does.
    if entry and not any(reason.startswith(FAILS) for reason in (path.off | path.dropped).values()):
        verdict = f"{json.dumps([path.off, path.shortcuts, path.dropped])}\n{json.dumps(path.errors)}"
        with suppress(OSError):
            write_atomically(entry, f"{fingerprint(entry.name, verdict)}\n{verdict}".encode())
    return path


def _entry(folder: Path, network: Network, wanted: FastPath, asked: Any) -> Path | None:
    # Each process compiles anew, which may fail this time, and suits its kernels to the first shapes that it meets.
    if wanted.takes("compiled_layers") or not (wanted.on or wanted.taken):
        return None
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return None
    conditions = conditions_of(network)
    return folder / fingerprint(conditions, wanted, asked) if conditions else None


def _read(entry: Path) -> str | None:
    """None for one that is missing or damaged."""
    try:
        checksum, _, verdict = entry.read_text(errors="replace").partition("\n")
    except OSError:
        return None
    return verdict if checksum == fingerprint(entry.name, verdict) else None
