"""Trains with your own collate_fn, as NeMo, TRL and Liger users write it.

The function applies the chat template, calls the processor, and sets the labels that carry no loss to -100.
"""

from typing import Any

import fiddle as fdl
import torch

from vlm_finetune import default_recipe, skipped_token_ids


def collate_fn(examples: list[dict[str, Any]], processor: Any) -> dict[str, torch.Tensor]:
    """Make the model's inputs from raw records. Each record here has a PIL `image`, a `question` and an `answer`."""
    texts = []
    for example in examples:
        chat = [
            {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": example["question"]}]},
            {"role": "assistant", "content": [{"type": "text", "text": example["answer"]}]},
        ]
        texts.append(processor.apply_chat_template(chat, tokenize=False))
    images = [[example["image"]] for example in examples]
    batch = processor(text=texts, images=images, padding=True, return_tensors="pt")
    batch["pixel_values"] = batch["pixel_values"].to(torch.bfloat16)

    # The labels line up with input_ids. Padding and image tokens carry no loss, and the question and the answer do.
    labels = batch["input_ids"].clone()
    labels[torch.isin(labels, skipped_token_ids(processor))] = -100
    batch["labels"] = labels
    return dict(batch)


def recipe() -> fdl.Config:
    config = default_recipe()
    config.model.name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    config.model.max_image_tokens = 64
    config.data.dataset = "builtin:parcels"
    config.data.val_fraction = 0.2
    config.data.collate_fn = collate_fn
    config.data.gbs = 8
    config.trainer.max_steps = 20
    return config
