"""Opens a server with OpenAI's chat API in the place of a run."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, Self

from vlm_finetune.config import Settings
from vlm_finetune.config.recipe.components import load_component
from vlm_finetune.config.run_flags import assign_flags, checked_flags
from vlm_finetune.config.section import Declared
from vlm_finetune.runs.saved_run import SavedRun
from vlm_finetune.utils.errors import UserError, raise_together

_URL = re.compile(r"(?i)https?://([\w.-]+|\[[\da-f:.]+\])(:\d{1,5})?(/[^@?#\s]*)?")
"""A URL without a password and without a query. Reports show the URL, so it may have no secret."""
_FOR_WEIGHTS = ("checkpoint", "model", "family", "precision", "use_4bit", "max_image_tokens", "devices", "reward")


@dataclass(frozen=True)
class Endpoint:
    """Represents a server that answers rows. It has those members of `SavedRun` that reading the rows needs."""

    url: str
    settings: Settings
    """The default settings, changed by the command's flags."""
    flags: Mapping[str, Any]

    @classmethod
    def open(cls, url: str, flags: Mapping[str, Any], known: list[Declared]) -> Self:
        """Check the URL and the flags. Nothing is sent yet."""
        if not _URL.fullmatch(url):
            raise UserError("A server's URL must be like https://HOST/v1. Put its key in the variable OPENAI_API_KEY.")
        flags, settings = checked_flags(flags, known), Settings()
        assign_flags(settings, flags, known)
        if "transform" in flags:
            settings.data.transform = load_component("data.transform", flags["transform"]).value
        return cls(url.rstrip("/"), settings, flags)

    def name_of(self, dataset: str) -> str:
        return dataset

    def settings_for(self, dataset: str) -> Settings:
        """Return the settings for reading this dataset."""
        own: dict[str, Any] = {"config": self.flags.get("dataset_config"), "image_root": self.flags.get("image_root")}
        return replace(self.settings, data=replace(self.settings.data, dataset=dataset, **own))


def open_models(
    names: list[str | PathLike[str]], flags: Mapping[str, Any], known: list[Declared]
) -> list[SavedRun | Endpoint]:
    """Open each run, Hub id or URL. Raise a `UserError` for a flag that none of them can use."""
    raise_together(
        f"{name} looks like a server's address. Write it as http://{name} or https://{name}."
        for name in map(str, names)
        if re.match(r"[\w.-]+:\d+(/|$)", name) and not Path(name).exists()
    )
    models = [
        Endpoint.open(name, flags, known)
        if isinstance(name, str) and re.match("(?i)https?://", name)
        else SavedRun.open(name, flags, known, may_download=True)
        for name in names
    ]
    given = models[0].flags
    if "served_model" in given and not any(isinstance(model, Endpoint) for model in models):
        raise UserError("--served-model names the model of a server. Pass the server's URL in place of a run.")
    if all(isinstance(model, Endpoint) for model in models):
        unusable = (keyword.replace("_", "-") for keyword in _FOR_WEIGHTS if given.get(keyword))
        raise_together(f"--{flag} needs a model on this machine, and not a server." for flag in unusable)
    return models
