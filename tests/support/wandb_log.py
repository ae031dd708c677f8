"""Runs W&B offline, and reads back the `.wandb` file of a run, which is a LevelDB log of protobuf records."""

import json
import struct
from contextlib import contextmanager

import wandb
from wandb.proto.wandb_internal_pb2 import Record

from tests.support.ranks import free_port

_BLOCK, _HEADER = 32768, 7
_ENDS_A_RECORD = (1, 4)


@contextmanager
def offline_wandb(monkeypatch, folder):
    """With no login, no files outside `folder`, and no address beyond this machine."""
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    for name in ("NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(folder / name))
    for name in ("WANDB_BASE_URL", "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_MODE", "offline")
    try:
        yield
    finally:
        wandb.teardown()


def read_records(folder):
    """One list for each time that the run was started, oldest first."""
    files = sorted(folder.glob("wandb/offline-run-*/*.wandb"))
    return [list(_records(path.read_bytes())) for path in files]


def _records(content):
    at, body = _HEADER, b""
    while at + _HEADER <= len(content):
        if (left := _BLOCK - at % _BLOCK) < _HEADER:
            at += left
            continue
        _, length, kind = struct.unpack_from("<IHB", content, at)
        body += content[at + _HEADER : at + _HEADER + length]
        at += _HEADER + length
        if kind in _ENDS_A_RECORD:
            yield Record.FromString(body)
            body = b""


def of_kind(records, kind):
    return [getattr(record, kind) for record in records if record.WhichOneof("record_type") == kind]


def as_dict(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def series(records, name):
    lines = (as_dict(history.item) for history in of_kind(records, "history"))
    return {line["trainer/global_step"]: line[name] for line in lines if name in line}
