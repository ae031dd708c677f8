"""Writes the folder that llama.cpp's converter reads: a stock export, with the changes that llama.cpp needs."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)
from transformers.utils import cached_file

from vlm_finetune.commands.export.gguf.template import gguf_template
from vlm_finetune.commands.export.layered import LayeredModel
from vlm_finetune.commands.export.stock import StockExporter
from vlm_finetune.commands.export.template import exported_spec
from vlm_finetune.models.families.idefics import Idefics
from vlm_finetune.runs.saved_run import SavedRun
from vlm_finetune.utils.files import write_json


def write_source(merged: LayeredModel, run: SavedRun, architecture: str, folder: Path) -> None:
    """Write the converter's input into `folder`.

    The weights are in fp32, because the converter computes with some, such as Gemma's norms, in the dtype it finds.
    """
    StockExporter().write(merged, run, torch.float32, folder)
    (folder / "chat_template.jinja").write_text(gguf_template(run), encoding="utf-8")
    _change(folder / "tokenizer_config.json", ["eos_token"], end_of_turn(run))
    if architecture != language_architectures(run)[0]:
        _change(folder / "config.json", ["text_config", "architectures"], [architecture])
    if is_one_tile(run):  # with any other size, llama.cpp shows the image twice: as a tile, and as the overview
        _change(folder / "processor_config.json", ["image_processor", "size", "longest_edge"], 0)
    _copy_sentencepiece(run, folder)


def language_architectures(run: SavedRun) -> list[str]:
    """Return the names under which the converter may know the language model. It looks up the first by default."""
    text = run.spec.config.get_text_config()
    names = [*(text.architectures or []), model_class(run), MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(text.model_type)]
    return [name for name in names if name] if run.spec.reads_images else [model_class(run)]


def model_class(run: SavedRun) -> str:
    """Return the name of the model's class, as `save_pretrained` writes it into the config."""
    config = run.spec.config
    known = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES if run.spec.reads_images else MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return str(known.get(config.model_type) or (config.architectures or [""])[0])


def end_of_turn(run: SavedRun) -> str:
    """Return the token that ends an answer, to be written as the file's EOS.

    llama.cpp always stops at the EOS, but at other tokens only if it knows their names.
    """
    chat, eos = run.encoder.chat, run.spec.tokenizer.eos_token
    stops = chat.stop_tokens(bool(run.encoder.trained_to_reason))
    ends = [token for token in chat.end_tokens if token in stops]  # without the token that ends only a tool call
    return str(eos) if eos in ends or not ends else ends[-1]


def is_one_tile(run: SavedRun) -> bool:
    """Return whether this is an Idefics model, such as SmolVLM, that sees each image whole and without tiles."""
    return isinstance(run.spec.family, Idefics) and not exported_spec(run).processor.image_processor.do_image_splitting


def _change(path: Path, keys: list[str], value: Any) -> None:
    """Set one nested value in a JSON file."""
    content = inner = json.loads(path.read_bytes())
    for key in keys[:-1]:
        inner = inner.setdefault(key, {})
    inner[keys[-1]] = value
    write_json(path, content)


def _copy_sentencepiece(run: SavedRun, folder: Path) -> None:
    """Copy the base model's `tokenizer.model`. transformers does not save it, and the converter may need it."""
    try:
        found = cached_file(run.settings.model.name, "tokenizer.model", revision=run.settings.model.revision)
    except (OSError, ValueError):  # most models have none, and full weights need no base model
        return
    shutil.copyfile(found, folder / "tokenizer.model")
