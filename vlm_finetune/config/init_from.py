"""What `--init-from` names: a finished run or a PEFT adapter, as its files describe it."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from vlm_finetune.config.named_code import refuse_code_in
from vlm_finetune.utils.errors import UserError
from vlm_finetune.utils.files import read_object

ADAPTER_CONFIG, MODEL_CONFIG = "adapter_config.json", "config.json"


def saved_folder(path: Path, called: str) -> Path:
    """The run folder that `path` is or is the result of, or else `path` as a bare adapter or model."""
    run = path.parent if path.name in ("adapter", "model") and path.is_dir() else path
    for folder, mark in [(path, "recipe.json"), (run, "recipe.json"), (path, ADAPTER_CONFIG), (path, MODEL_CONFIG)]:
        if (folder / mark).is_file():
            return folder
    problem = f"has no recipe.json, {ADAPTER_CONFIG} or {MODEL_CONFIG}" if path.exists() else "does not exist"
    raise UserError(f"{called} {problem}. Pass a training run's --output-dir, or an adapter.")


@dataclass(frozen=True)
class InitSource:
    name: str
    """As it was given."""
    folder: Path
    """Of the weights."""
    run: Path | None
    """None for an adapter without its run folder."""

    @classmethod
    def find(cls, name: str) -> Self:
        path = saved_folder(Path(name).expanduser().resolve(), f"--init-from {name}")
        if (path / "recipe.json").is_file():
            results = [path / each for each in ("model", "adapter") if (path / each).is_dir()]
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
        return self.run is not None and self.folder.name == "model"

    @property
    def adapter_file(self) -> Path:
        return self.folder / "adapter_model.safetensors"

    @cached_property
    def adapter_config(self) -> dict[str, Any]:
        return read_object(self.folder / ADAPTER_CONFIG)

    @cached_property
    def sources(self) -> dict[str, Any]:
        """The run's `sources.json`. Empty where there is none."""
        return read_object(self.run / "sources.json") if self.run and (self.run / "sources.json").exists() else {}

    @property
    def chat_template(self) -> str | None:
        """The one that was saved beside the weights."""
        path = self.folder / "chat_template.jinja"
        return path.read_text(encoding="utf-8") if path.is_file() else None


def refuse_code_of_base(name: str) -> None:
    """The earlier run chose this model, and the user may never have seen it."""
    if (config := Path(name).expanduser() / MODEL_CONFIG).is_file():
        refuse_code_in(config, read_object(config), "If you trust it, name it as --model.")
