"""The flags of the commands that open a saved run. In Python they are keywords."""

from collections.abc import Mapping
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Literal

from vlm_finetune.config.section import NOTHING, About, Declared
from vlm_finetune.config.settings import DECLARED
from vlm_finetune.utils.errors import UserError, raise_together, suggestion


def _own(name: str, annotation: Any, metavar: str, help: str, default: Any = None, **bounds: Any) -> Declared:
    return Declared(name, annotation, About(help, NOTHING, "--" + name.replace("_", "-"), metavar, **bounds), default)


def _replacing(path: str, **about: Any) -> Declared:
    """It replaces that setting of the run."""
    return replace(DECLARED[path], about=replace(DECLARED[path].about, **about), default=None)


WEIGHTS = [
    _own("checkpoint", str | int, "STEP", "A kept checkpoint's step, best or last; by default the result"),
    _replacing("model.name", help="Where the base model is, if it has moved"),
    _replacing("model.precision", help="By default the run's"),
    _replacing("model.trust_remote_code", help="Run the code that the model or run names"),
    _own("allow_other_base", bool, "", "Accept base weights that differ from those that the run started from"),
]
EXPORTING = [
    _own("format", Literal["transformers", "gguf"], "", "By default transformers; gguf is for llama.cpp"),
    _own("gguf_type", Literal["f16", "q8_0"], "", "The weights of a GGUF; by default f16"),
    _own("llama_cpp", str, "DIR", "A checkout of llama.cpp, for its converter; by default that of llama-server"),
    _own("check_rows", int, "N", "How many of the run's rows to compare answers on; by default 16", minimum=0),
]
ANSWERING = [
    _own("dataset_config", str, "NAME", "The subset of a Hub dataset"),
    _own("split", str, "SPLIT", "The split, or a slice such as test[:100]"),
    _own("image_root", str, "DIR", "The folder that the image paths of --dataset start from"),
    *(_replacing(path) for path, declared in DECLARED.items() if declared.about.on_saved_runs),
    _replacing(
        "evaluation.max_new_tokens",
        flag="--max-new-tokens",
        help="The longest answer; by default 512, or in evaluate a margin over the longest reference",
    ),
    _replacing("evaluation.batch_size", flag="--batch-size"),
    _replacing("evaluation.json_schema", flag="--json-schema", metavar="FILE", help="Hold answers to this JSON Schema"),
    _replacing("evaluation.confidence", flag="--confidence", help="Give each answer a confidence, from 0 to 1"),
    *map(_replacing, ["trainer.accelerator", "fast.cache_dir", "fast.plain"]),
]
EVALUATING = [*ANSWERING, _replacing("objective.rewards", help="Score by a reward too, as in training; repeatable")]
PREDICTING = [
    *(each for each in ANSWERING if each.keyword != "group_column"),
    _replacing("trainer.devices", help="Share the rows among N devices; on a CPU, processes"),
]
API_KEY_VARIABLE = "VLM_FINETUNE_API_KEY"
LISTENING = [
    _own("host", str, "ADDRESS", "The address to listen on; beyond loopback it needs --api-key", "127.0.0.1"),
    _own("port", int, "N", "0 takes a free one", 8000, minimum=0, below=2**16),
    _own("api_key", str, "KEY", f"What clients must send as their bearer token; by default ${API_KEY_VARIABLE}"),
    _own("max_queue", int, "N", "Requests that may wait for a place in the batch; more get a 429", 64, minimum=0),
    _own("max_body_mb", float, "MB", "A larger request gets a 413", 20, above=0),
    _own("max_megapixels", float, "N", "For all images, pages and video frames of one request", 250, above=0),
    _own("no_base", bool, "", "Do not offer the base model, which after --full needs its own memory"),
]
SERVING = [
    *LISTENING,
    *map(_replacing, ["data.prompt", "data.system", "data.tools", "data.max_pages"]),
    _replacing("data.fetch_urls", help="Download the images that requests give as URLs, from any address"),
    _replacing(
        "evaluation.max_new_tokens", flag="--max-new-tokens", help="For requests that set no limit; by default 512"
    ),
    *(
        each
        for each in ANSWERING
        if each.keyword in ("batch_size", "json_schema", "confidence", "accelerator", "plain")
    ),
]


def checked_flags(values: Mapping[str, Any], known: list[Declared]) -> dict[str, Any]:
    """Those that are not None, by their keywords."""
    flags = {each.keyword: each for each in known}
    raise_together(f"There is no keyword {name}. {suggestion(name, flags)}" for name in values if name not in flags)
    given = {name: fspath(value) if isinstance(value, PathLike) else value for name, value in values.items()}
    given = {name: value for name, value in given.items() if value is not None}
    raise_together(problem for name, value in given.items() for problem in flags[name].problems(value))
    return given


def as_path(value: Any, name: str) -> Path:
    if not isinstance(value, str | PathLike):
        raise UserError(f"{name} must be a path, not {type(value).__name__}.")
    return Path(value).expanduser()
