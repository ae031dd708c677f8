"""Defines the chat format of a model whose prompt tokens attend to each other in both directions, such as PaliGemma."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from vlm_finetune.data.encoding.chat_format import Rendered
from vlm_finetune.data.encoding.tool_chat import ToolChatFormat
from vlm_finetune.data.row import Turn


class PrefixChatFormat(ToolChatFormat):
    """Renders a chat as one prefix, which is not trained, and one answer."""

    def render(self, turns: Sequence[Turn]) -> Rendered:
        """Render the chat with only its last answer trained, because each token before that sees the next one."""
        rendered = super().render(turns)
        return replace(rendered, answers=rendered.answers[-1:])

    def _render(self, messages: list[dict[str, Any]], add_generation_prompt: bool, **options: Any) -> str:
        """Apply the template, and add what the processor would: a BOS after the images, a newline after a prompt."""
        text = super()._render(messages, add_generation_prompt, **options)
        before, image, after = text.rpartition(self._processor.image_token)
        ending = "" if messages[-1]["role"] == "assistant" else "\n"
        return before + image + self._processor.tokenizer.bos_token + after + ending
