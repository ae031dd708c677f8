"""Finds the finished run or the PEFT adapter that `--init-from` names, and refuses saved configs that load code."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from vlm_finetune.utils.errors import UserError
from vlm_finetune.utils.files import read_object

ADAPTER_CONFIG, MODEL_CONFIG = "adapter_config.json", "config.json"


def saved_folder(path: Path, called: str) -> Path:
    """Return the run folder that `path` is or belongs to, or else `path` itself if it is a bare adapter or model.

    Args:
        path: The folder that the user has named.
        called: The words by which the error message refers to that folder.
    """
    run = path.parent if path.name in ("adapter", "model") and path.is_dir() else path
    for folder, mark in [(path, "recipe.json"), (run, "recipe.json"), (path, ADAPTER_CONFIG), (path, MODEL_CONFIG)]:
        if (folder / mark).is_file():
            return folder
    problem = f"has no recipe.json, {ADAPTER_CONFIG} or {MODEL_CONFIG}" if path.exists() else "does not exist"
    raise UserError(f"{called} {problem}. Pass a training run's --output-dir, or an adapter.")


@dataclass(frozen=True)
class InitSource:
    """Represents the run or the adapter from whose weights a new run starts."""

    name: str
    """The value of --init-from, as the user gave it."""
    folder: Path
    """The folder with the weights."""
    run: Path | None
    """The run folder, or None for an adapter without one."""

    @classmethod
    def find(cls, name: str) -> Self:
        """Return the source that `--init-from name` refers to, or raise a `UserError` if it cannot be used."""
        path = saved_folder(Path(name).expanduser().resolve(), f"--init-from {name}")
        if (path / "recipe.json").is_file():
            results = [path / kind for kind in ("model", "adapter") if (path / kind).is_dir()]
            if not results:
                raise UserError(f"--init-from {name} has no adapter/, so it has not finished. Use --resume on it.")
            start = cls(name, results[0], path)
        elif (path / ADAPTER_CONFIG).is_file():
            start = cls(name, path, None)
        else:
            raise UserError(f"--init-from {name} is a whole model, and no run or adapter. Pass it as --model.")
        if not start.is_full and not start.adapter_file.is_file():
            raise UserError(
                f"{start.folder} has no {start.adapter_file.name}. Copy it again, or save it in that format."
            )
        if not start.is_full:
            refuse_code_in(start.folder / ADAPTER_CONFIG, start.adapter_config, "Choose another --init-from.")
        return start

    @property
    def is_full(self) -> bool:
        """Return whether the source is a run that has trained the whole model, and not an adapter."""
        return self.run is not None and self.folder.name == "model"

    @property
    def adapter_file(self) -> Path:
        return self.folder / "adapter_model.safetensors"

    @cached_property
    def adapter_config(self) -> dict[str, Any]:
        return read_object(self.folder / ADAPTER_CONFIG)

    @cached_property
    def sources(self) -> dict[str, Any]:
        """Return the content of the run's `sources.json`, or an empty dict if there is no such file."""
        return read_object(self.run / "sources.json") if self.run and (self.run / "sources.json").exists() else {}

    @property
    def chat_template(self) -> str | None:
        """Return the chat template that was saved beside the weights, if there is one."""
        path = self.folder / "chat_template.jinja"
        return path.read_text(encoding="utf-8") if path.is_file() else None


def refuse_code_of_base(name: str) -> None:
    """Raise a `UserError` if the config of an inherited base model would load code.

    The earlier run chose this model, so the user may never have seen it.
    """
    config = Path(name).expanduser() / MODEL_CONFIG
    if config.is_file():
        refuse_code_in(config, read_object(config), "If you trust it, name it as --model.")


def refuse_code_in(path: Path, values: dict[str, Any], advice: str, inside: str = "") -> None:
    """Raise a `UserError` if a saved config has an entry that makes a library import code without asking.

    Such entries name a kernel on the Hub, or PEFT's Megatron module.

    Args:
        path: The config's file, for the message.
        values: The config's content.
        advice: The sentence that ends the message.
        inside: The keys that lead to `values`, if it is nested in the config.
    """
    for key, value in values.items():
        is_kernel = "_implementation" in inside + key and isinstance(value, str) and "/" in value
        if is_kernel or (key == "megatron_config" and value):
            raise UserError(f"{path} sets {key}, which would load the code that it names. {advice}")
        if isinstance(value, dict):
            refuse_code_in(path, value, advice, inside + key)
