"""Finds the files of a model that is named by its Hub id in the place of a run."""

import re
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError

from vlm_finetune.models.spec import known_fix
from vlm_finetune.utils.errors import UserError, first_line

_NEEDED = ["*.json", "*.jinja", "*.txt", "*.model", "*.py", "model*.safetensors", "adapter_model.safetensors"]


def is_hub_name(name: object) -> bool:
    """Tell whether a name is like `owner/model`, and cannot be a mistyped path since there is no folder `owner`."""
    return isinstance(name, str) and bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not Path(name).parent.exists()


def download(name: str) -> Path:
    """Return the folder in the Hub's cache that has this model, after fetching what is missing."""
    try:
        return Path(snapshot_download(name, allow_patterns=_NEEDED, ignore_patterns="*/*"))
    except (OSError, HFValidationError) as error:
        advice = known_fix(error, name) or "Pass a training run's --output-dir, a Hub id or a server's URL."
        problem = f"The run folder {name} does not exist, and the Hub gave no such model: {first_line(error)}"
        raise UserError(f"{problem}\n{advice}") from error
