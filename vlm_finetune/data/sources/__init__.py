"""Where rows come from."""

from pathlib import Path

from vlm_finetune.config.data import DataSettings
from vlm_finetune.data.sources.base import Record, Source
from vlm_finetune.data.sources.hub import open_hub
from vlm_finetune.data.sources.jsonl import open_jsonl
from vlm_finetune.data.sources.parcels import draw_parcels
from vlm_finetune.errors import UserError

__all__ = ["Record", "Source", "open_source"]

PARCELS = "builtin:parcels"


def open_source(name: str, split: str, settings: DataSettings, cache: Path) -> Source:
    path = draw_parcels(cache) if name == PARCELS else Path(name).expanduser()
    if path.is_file():
        return open_jsonl(path, split)
    if not path.is_dir() and _looks_like_path(name):
        raise UserError(f"The dataset {name} does not exist. --dataset takes a file, a folder or a Hub id.")
    return open_hub(name, settings.config, settings.revision, split)


def _looks_like_path(name: str) -> bool:
    return name.startswith((".", "/", "~")) or name.count("/") > 1 or name.endswith((".jsonl", ".json"))
