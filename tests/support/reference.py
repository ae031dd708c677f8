"""The stock computation, written without the package: the processor's padded batch and transformers' own loss."""

import torch
from PIL import Image


def as_chat(row):
    if "messages" in row:
        return row["messages"], row.get("images", [])
    images = [row["image"]] if row.get("image") else []
    user = [{"type": "image"}] * len(images) + [{"type": "text", "text": row["question"]}]
    answer = [{"type": "text", "text": row["answer"]}]
    return [{"role": "user", "content": user}, {"role": "assistant", "content": answer}], images


def stock_batch(processor, rows, folder):
    """For templates that write their own BOS, and one newline token after the end-of-turn token."""

    def encode(messages, images, **options):
        shown = sum(part["type"] == "image" for message in messages for part in message["content"])
        text = processor.apply_chat_template(messages, tokenize=False, **options)
        return text, [Image.open(folder / name).convert("RGB") for name in images[:shown]]

    def process(encoded):
        texts, images = map(list, zip(*encoded, strict=True))
        return processor(
            text=texts,
            images=images if any(images) else None,
            add_special_tokens=False,
            padding=True,
            padding_side="right",
            return_tensors="pt",
        )

    chats = [as_chat(row) for row in rows]
    batch = process([encode(*each) for each in chats])
    labels = torch.full_like(batch["input_ids"], -100)
    for number, (messages, images) in enumerate(chats):
        for turn, message in enumerate(messages):
            if message["role"] == "assistant":
                start = process([encode(messages[:turn], images, add_generation_prompt=True)])["input_ids"].shape[1]
                stop = process([encode(messages[: turn + 1], images)])["input_ids"].shape[1] - 1
                labels[number, start:stop] = batch["input_ids"][number, start:stop]
    return {**batch, "labels": labels}


def relative_error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()
