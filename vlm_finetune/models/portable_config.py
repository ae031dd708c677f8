"""Keeps a saved config readable by the older transformers that servers pin."""

import json
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig


def make_config_portable(folder: Path, config: PreTrainedConfig) -> None:
    """Rewrites the `config.json` that `config` has been saved as."""
    path = folder / "config.json"
    saved = json.loads(path.read_bytes())
    _name_rope_default(saved, config)
    path.write_text(json.dumps(saved, indent=2) + "\n", encoding="utf-8")


def _name_rope_default(saved: dict[str, Any], config: PreTrainedConfig) -> None:
    """Newer releases save a tower's default RoPE as "axial", and read either name. Older ones know only "default"."""
    rope = saved.get("rope_parameters") or {}
    if rope.get("rope_type") == getattr(config, "default_rope_type", "default"):
        rope["rope_type"] = "default"
    for name in config.sub_configs:
        if saved.get(name):
            _name_rope_default(saved[name], getattr(config, name))
