"""Teaches SmolLM2-135M to call a depot's tools, on chats that the package writes. It takes minutes on two CPU cores.

The model's chat template has no place for tools, so the recipe gives it another. For a model that supports tools,
such as Qwen/Qwen3-VL-2B-Instruct, pass --model and --chat-template ''.
"""

from pathlib import Path

import fiddle as fdl

from vlm_finetune import default_recipe


def recipe() -> fdl.Config:
    config = default_recipe()
    config.model.name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    config.model.chat_template = str(Path(__file__).with_name("chatml_with_tools.jinja"))
    config.data.dataset = "builtin:depot"
    config.data.val_fraction = 0.2
    config.data.gbs = 8
    config.optimizer.lr = 1e-3
    config.evaluation.compare = True
    return config
