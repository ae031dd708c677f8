"""Declares the flags of the commands that open a saved run. In Python, the flags are keywords."""

from collections.abc import Mapping
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Literal

from vlm_finetune.config import Settings
from vlm_finetune.config.section import NOTHING, About, Declared
from vlm_finetune.config.settings import DECLARED
from vlm_finetune.utils.errors import UserError, raise_together, suggestion


def _flag(name: str, annotation: Any, metavar: str, help: str, default: Any = None, **bounds: Any) -> Declared:
    """Declare a flag that stands for no setting of a run."""
    return Declared(name, annotation, About(help, NOTHING, "--" + name.replace("_", "-"), metavar, **bounds), default)


def _replacing(path: str, **about: Any) -> Declared:
    """Declare a flag that replaces the run's setting at `path`. `about` changes its flag or its help text."""
    declared = DECLARED[path]
    annotation = Any if declared.about.is_code else declared.annotation  # code is checked when it is loaded
    return replace(declared, annotation=annotation, about=replace(declared.about, **about), default=None)


_TRANSFORM = _replacing("data.transform", help="Your function that rewrites each record, as in training")
_SMALLER = [
    _replacing("model.use_4bit", help="Load the language model in 4 bits, which saves memory and changes some answers"),
    _replacing("model.max_image_tokens", help="The most tokens that one image may become; by default as in training"),
]

WEIGHTS = [
    _flag("checkpoint", str | int, "STEP", "The checkpoint to use: a step, best or last; by default the run's result"),
    _replacing("model.name", help="Where the base model is, if it has moved"),
    _replacing("model.family", help="Your Family, if the run was trained with one"),
    _replacing("model.precision", help="The data type to compute in; by default the one that the run used"),
    _replacing("model.trust_remote_code", help="Run the Python code that the model ships, or that the run names"),
    _flag("allow_other_base", bool, "", "Accept base weights that differ from those that the run started from"),
]
EXPORTING = [
    _flag(
        "format",
        Literal["transformers", "gguf"],
        "",
        "The format to write: transformers (the default), or gguf for llama.cpp",
    ),
    _flag(
        "gguf_type", Literal["f16", "q8_0", "q4_k_m"], "", "The data type of the weights in a GGUF file; by default f16"
    ),
    _flag("llama_cpp", str, "DIR", "A checkout of llama.cpp, for its converter; by default that of llama-server"),
    _flag("check_rows", int, "N", "How many of the run's rows to compare answers on; by default 16", minimum=0),
    _TRANSFORM,
]
ANSWERING = [
    _flag("dataset_config", str, "NAME", "The subset of a Hub dataset"),
    _flag("split", str, "SPLIT", "The split, or a slice such as test[:100]"),
    _flag("image_root", str, "DIR", "The folder that the image paths of --dataset start from"),
    _TRANSFORM,
    *(_replacing(path) for path, declared in DECLARED.items() if declared.about.on_saved_runs),
    _replacing(
        "evaluation.max_new_tokens",
        flag="--max-new-tokens",
        help="The most tokens in an answer; by default 512, or in evaluate a little more than the longest reference",
    ),
    _replacing("evaluation.batch_size", flag="--batch-size"),
    _replacing(
        "evaluation.json_schema", flag="--json-schema", metavar="FILE", help="Make every answer follow this JSON Schema"
    ),
    _replacing("evaluation.confidence", flag="--confidence", help="Give each answer a confidence, from 0 to 1"),
    _flag(
        "choices",
        str | list[str],
        "A,B,C",
        "Answer with one of these, and give their probabilities; auto takes a row's options or training's answers",
    ),
    _flag("served_model", str, "NAME", "The model to ask, where a server's URL stands in place of a run"),
    *_SMALLER,
    *map(_replacing, ["trainer.accelerator", "fast.cache_dir", "fast.plain"]),
]
MAX_ERROR = 0.05
EVALUATING = [
    *ANSWERING,
    _flag(
        "max_error",
        float,
        "RATE",
        "With --confidence, the share of a JSON field's accepted values that may be wrong",
        MAX_ERROR,
        above=0,
        below=1,
    ),
    _replacing("objective.rewards", help="Score by a reward too, as in training; repeatable"),
    _replacing("evaluation.monitor", help="The score that leads; by default the run's, or one that suits the answers"),
]
PREDICTING = [
    *(flag for flag in ANSWERING if flag.keyword != "group_column"),
    _replacing("trainer.devices", help="Share the rows among N devices, or among N processes on a CPU"),
]
API_KEY_VARIABLE = "VLM_FINETUNE_API_KEY"
LISTENING = [
    _flag("host", str, "ADDRESS", "The address to listen on; beyond loopback it needs --api-key", "127.0.0.1"),
    _flag("port", int, "N", "The port to listen on; 0 picks a free one", 8000, minimum=0, below=2**16),
    _flag(
        "api_key", str, "KEY", f"The key that clients must send as their bearer token; by default ${API_KEY_VARIABLE}"
    ),
    _flag(
        "max_queue",
        int,
        "N",
        "How many requests may wait for a slot in the batch; further ones get status 429",
        64,
        minimum=0,
    ),
    _flag("max_body_mb", float, "MB", "The size limit for one request; a larger one gets status 413", 20, above=0),
    _flag(
        "max_megapixels",
        float,
        "N",
        "The limit on the pixels of all images, pages and video frames in one request",
        250,
        above=0,
    ),
    _flag("no_base", bool, "", "Do not offer the base model, which after --full needs its own memory"),
]
SERVING = [
    *LISTENING,
    *_SMALLER,
    *map(_replacing, ["data.prompt", "data.suffix", "data.system", "data.tools", "data.max_pages"]),
    _replacing("data.fetch_urls", help="Download the images that requests give as URLs, from any address"),
    _replacing(
        "evaluation.max_new_tokens",
        flag="--max-new-tokens",
        help="The most tokens in an answer, for requests that set no limit; by default 512",
    ),
    *(
        flag
        for flag in ANSWERING
        if flag.keyword in ("batch_size", "json_schema", "confidence", "accelerator", "plain")
    ),
]


def assign_flags(settings: Settings, flags: Mapping[str, Any], known: list[Declared]) -> None:
    """Change each setting that one of the checked flags stands for. Flags that name the user's code are left out."""
    for flag in known:
        if flag.keyword in flags and "." in flag.path and not flag.about.is_code:
            settings.assign(flag.path, flags[flag.keyword])


def checked_flags(values: Mapping[str, Any], known: list[Declared]) -> dict[str, Any]:
    """Return the values that are not None, by keyword. Raise a `UserError` for an unknown keyword or a wrong value."""
    flags = {flag.keyword: flag for flag in known}
    raise_together(f"There is no keyword {name}. {suggestion(name, flags)}" for name in values if name not in flags)
    given = {name: fspath(value) if isinstance(value, PathLike) else value for name, value in values.items()}
    given = {name: value for name, value in given.items() if value is not None}
    raise_together(problem for name, value in given.items() for problem in flags[name].problems(value))
    return given


def as_path(value: Any, name: str) -> Path:
    """Return the argument called `name` as a path, or raise a `UserError` if it is not one."""
    if not isinstance(value, str | PathLike):
        raise UserError(f"{name} must be a path, not {type(value).__name__}.")
    return Path(value).expanduser()
