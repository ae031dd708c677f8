"""Works out the flags with which vLLM serves an export as it was trained. They were read from vLLM 0.36's source."""

import json
from typing import Any

from vlm_finetune.runs.saved_run import SavedRun

_BUDGET_OPTIONS = ("max_soft_tokens", "max_patches", "max_tiles", "max_image_tokens")
_TOOL_PARSERS = {
    "<function=": "qwen3_coder",
    "<arg_key>": "glm45",
    "<tool_call>": "hermes",
    "<|tool_call>": "gemma4",
    "<|tool_call_start|>": "lfm2",
    "[TOOL_CALLS]": "mistral",
    "<function_calls>": "olmo3",
    "ipython": "llama3_json",
}
"""vLLM's parser of tool calls, by a text that a chat template has if it writes calls in that form. The first counts."""


def media_flags(run: SavedRun) -> list[str]:
    """Return the flags for the run's image budget and for its number of frames.

    The saved processor has the budget too. But for some models, vLLM counts an image's tokens without it.
    """
    if not run.spec.reads_images:
        return []
    processor, videos, frames = run.spec.processor, run.encoder.video_tokens, run.settings.data.video_frames
    images = processor.image_processor.to_dict()
    options: dict[str, Any] = {name: images[name] for name in _BUDGET_OPTIONS if images.get(name)}
    size = dict(images.get("size") or {})
    if size.get("longest_edge") and size.get("shortest_edge"):  # these count pixels, and a clip has its own
        options["images_kwargs"] = {"size": size}
        if videos:
            options["videos_kwargs"] = videos.format.options(processor, frames)
    flags = ["--mm-processor-kwargs", json.dumps(options)] if options else []
    return flags + (["--media-io-kwargs", json.dumps({"video": {"num_frames": frames}})] if videos else [])


def tool_flags(run: SavedRun) -> list[str]:
    """Return the flags with which vLLM turns the model's tool calls into those of the chat API."""
    template = str(run.spec.processor.chat_template)
    parser = next((name for text, name in _TOOL_PARSERS.items() if text in template), None)
    return ["--enable-auto-tool-choice", "--tool-call-parser", parser] if parser else []
