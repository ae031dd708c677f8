"""The models that a server offers, and the names under which a request can ask for them."""

import re
from pathlib import Path
from typing import Any

from vlm_finetune.commands.serve.models import BASE, TunedModel, UntunedModel
from vlm_finetune.commands.serve.replies import Refusal
from vlm_finetune.config.recipe import saved_settings
from vlm_finetune.runs.answerer import RunAnswerer
from vlm_finetune.runs.saved_run import SavedRun

_WORDS_FOR_BASE = {"base", "basemodel", "baseline", "untuned", "original", "pretrained"}
_HUB_CACHE = re.compile(r"models--(?:.*--)?(.+)/snapshots/\w+$")


class Catalogue:
    def __init__(self, answerer: RunAnswerer, offers_base: bool) -> None:
        run = answerer.run
        knows_base = not (run.is_bare and run.is_full) or "model" in run.flags
        self._base_ids = _base_ids(run) if knows_base else set()
        self._base_names = _WORDS_FOR_BASE | set(filter(None, map(_simplified, self._base_ids)))
        self._folder_name = run.folder.path.resolve().name
        is_taken = self._folder_name.casefold() == BASE or self._folder_name in self._base_ids
        self.tuned = TunedModel(answerer, "tuned" if is_taken else self._folder_name)
        self.base = UntunedModel(answerer) if knows_base and offers_base else None
        self._why_no_base = (
            "This server does not offer the base model. Start it without --no-base."
            if knows_base
            else "The folder does not say which model it was tuned from. Start the server with that as --model."
        )

    def find(self, name: str) -> TunedModel:
        """Any name for the base model gives that model or an error. Other names give the tuned one."""
        if name == self.tuned.name:
            return self.tuned
        if name == self._folder_name and name != BASE:
            message = f"The name {name} could mean the run or its base model. Ask for tuned or for base."
            raise Refusal(400, message, "model_not_found", "model")
        if _simplified(name) not in self._base_names:
            return self.tuned
        if self.base is None:
            raise Refusal(404, self._why_no_base, "model_not_found", "model")
        return self.base

    def described(self) -> dict[str, dict[str, Any]]:
        """What `/v1/models` says of each model, by its name."""
        data = self.tuned.answerer.run.settings.data
        shared = {"prompt": data.prompt, "prompt_first": data.prompt_first}
        models = (model for model in (self.tuned, self.base) if model)
        return {model.name: {"id": model.name, "loaded": model.is_loaded, **shared} for model in models}


def _base_ids(run: SavedRun) -> set[str]:
    """Where the base model is, and where it was in training."""
    names = {run.settings.model.name}
    if not run.is_bare:
        names.add(saved_settings(run.folder.recipe).model.name)
    return names | {Path(name).resolve().as_posix() for name in names if Path(name).exists()}


def _simplified(name: str) -> str:
    """A model's name without its owner or folder, its revision or tag, its case and its punctuation."""
    name = name[-1000:].strip().replace("\\", "/").rstrip("/")
    in_cache = _HUB_CACHE.search(name)
    last = in_cache[1] if in_cache else name.rpartition("/")[2]
    return re.sub(r"[@:].*|[\W_]", "", last).casefold()
