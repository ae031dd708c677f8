"""Maps flags to settings. Besides our own flags, these are the flags of TRL's and Liger's example scripts."""

import argparse
from collections.abc import Callable
from typing import Any

from vlm_finetune.config.settings import DECLARED
from vlm_finetune.utils.errors import UserError

FLAGS = {declared.about.flag: declared for declared in DECLARED.values() if declared.about.flag}
ROWS_PER_DEVICE, ACCUMULATION = "data.mbs", "accumulation"
DEFAULT_ROWS_PER_DEVICE = 8
"""The batch size per device that transformers' Trainer uses when only the accumulation is given."""


def boolean(text: str) -> bool:
    """Read a flag's value as true or false."""
    return _choice(text, {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False})


def whole_number(text: str) -> int:
    """Read a flag's value as a whole number from 1 up. It may be written as a float, such as 3.0."""
    if not float(text).is_integer() or float(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, not {text}")
    return int(float(text))


def dtype(text: str) -> str:
    """Convert torch's name of a data type to the value of --precision."""
    return _choice(text, {"auto": "auto", "bfloat16": "bf16", "float16": "fp16", "float32": "fp32"})


def _choice(text: str, meanings: dict[str, Any]) -> Any:
    if text.lower() not in meanings:
        raise argparse.ArgumentTypeError(f"must be one of {', '.join(meanings)}, not {text}")
    return meanings[text.lower()]


def _sets(path: str) -> Callable[[Any], dict[str, Any]]:
    return lambda value: {path: value}


ALIASES: dict[str, tuple[Callable[[str], Any], Callable[[Any], dict[str, Any]]]] = {
    "--model_name_or_path": (str, _sets("model.name")),
    "--model_name": (str, _sets("model.name")),
    "--dataset_name": (str, _sets("data.dataset")),
    "--dataset_subset": (str, _sets("data.config")),
    "--per_device_train_batch_size": (whole_number, _sets(ROWS_PER_DEVICE)),
    "--batch_size": (whole_number, _sets(ROWS_PER_DEVICE)),
    "--gradient_accumulation_steps": (whole_number, _sets(ACCUMULATION)),
    "--output_dir": (str, _sets("output_dir")),
    "--bf16": (boolean, lambda on: {"model.precision": "bf16" if on else "fp32"}),
    "--torch_dtype": (dtype, lambda name: {} if name == "auto" else {"model.precision": name}),
    "--gradient_checkpointing": (boolean, _sets("model.gradient_checkpointing")),
    "--learning_rate": (float, _sets("optimizer.lr")),
    "--num_train_epochs": (whole_number, _sets("trainer.max_epochs")),
    "--max_seq_length": (whole_number, lambda length: {"data.max_length": length, "data.truncate": True}),
    "--use_4_bit": (boolean, _sets("model.use_4bit")),
    "--use_8_bit": (boolean, _sets("model.use_8bit")),
    "--use_liger": (boolean, _sets("model.use_liger")),
    "--use_multi_gpu": (boolean, lambda on: {"model.device_map": "auto" if on else None}),
    "--use_adapters": (boolean, lambda on: {"model.full": not on}),
    "--optimizer_name": (str, _sets("optimizer.name")),
    "--bnb_4bit_quant_type": (str, _sets("model.quant_type")),
    "--use_bnb_nested_quant": (boolean, _sets("model.nested_quant")),
}
"""For each flag of those scripts, a function that reads its value and one that returns the settings for that value."""


def settings_of(flags: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that the flags stand for, by path. The caller applies `ACCUMULATION`, which is no setting."""
    values = {FLAGS[flag].path: value for flag, value in flags.items() if flag in FLAGS}
    for flag in (alias for alias in ALIASES if alias in flags):
        for path, value in ALIASES[flag][1](flags[flag]).items():
            if values.setdefault(path, value) != value:
                raise UserError(f"{flag} sets {path} to {value}, and another flag to {values[path]}. Keep one.")
    return values
