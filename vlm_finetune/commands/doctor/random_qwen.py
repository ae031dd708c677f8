"""Makes a Qwen model with random weights and a real processor, and rows to train it on. Nothing is downloaded."""

import json
import random
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from PIL import Image
from tokenizers import ByteLevelBPETokenizer, Tokenizer

QUESTIONS_AN_IMAGE = 3
SMALL: dict[str, dict[str, Any]] = {
    "text": {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 2, "num_attention_heads": 2},
    "tower": {"depth": 2, "embed_dim": 128, "num_heads": 2},
}
_IMAGE_SIDE = 448  # a token is 28 x 28 pixels
WORDS = [first + second for first in ("ba", "ko", "mi", "su", "te") for second in ("lan", "rim", "tos", "vek")]
_MARKS = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
_TEMPLATE = (
    "{% for turn in messages %}{{ '<|im_start|>' + turn.role + '\n' }}{% for part in turn.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}{% endfor %}"
    "{{ '<|im_end|>\n' }}{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def save_model(
    folder: Path, shape: dict[str, dict[str, Any]], device: str = "cpu", model_type: str = "qwen2_vl"
) -> Path:
    """Save a random model and its processor in `folder`, and return it. `shape` has the sizes, as in `SMALL`."""
    tokenizer = make_tokenizer()
    config = model_config(tokenizer, shape, model_type)
    patch_size = config.vision_config.patch_size
    videos = (hf.Qwen3VLVideoProcessor if "qwen3" in model_type else hf.Qwen2VLVideoProcessor)(patch_size=patch_size)
    images = hf.Qwen2VLImageProcessor(patch_size=patch_size)
    hf.PROCESSOR_MAPPING[type(config)](images, tokenizer, videos, chat_template=_TEMPLATE).save_pretrained(folder)
    torch.manual_seed(0)
    with torch.device(device):
        hf.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


def model_config(
    tokenizer: hf.PreTrainedTokenizerFast, shape: dict[str, dict[str, Any]], model_type: str = "qwen2_vl"
) -> Any:
    """Return a config with the sizes in `shape` and with this tokenizer's special tokens."""
    output_width = "hidden_size" if model_type == "qwen2_vl" else "out_hidden_size"
    return hf.AutoConfig.for_model(
        model_type,
        text_config={
            "vocab_size": len(tokenizer),
            "num_key_value_heads": 2,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]},
            **{f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("pad", "bos", "eos")},
            **shape["text"],
        },
        vision_config={**shape["tower"], output_width: shape["text"]["hidden_size"]},
        tie_word_embeddings=True,
        **{f"{name}_token_id": tokenizer.convert_tokens_to_ids(f"<|{mark}|>") for name, mark in _MARKS.items()},
    )


def write_rows(folder: Path, images: int) -> Path:
    """Write random images, with several random questions about each, into `folder`. Return the JSONL file's path."""
    rng = random.Random(0)
    folder.mkdir(parents=True)
    with (folder / "rows.jsonl").open("w") as file:
        for number in range(images):
            picture = Image.frombytes("RGB", (16, 16), rng.randbytes(768))
            picture.resize((_IMAGE_SIDE, _IMAGE_SIDE)).save(folder / f"{number}.jpg")
            for _ in range(QUESTIONS_AN_IMAGE):
                question = " ".join(rng.choices(WORDS, k=rng.randint(8, 20)))
                answer = " ".join(rng.choices(WORDS, k=rng.randint(2, 12)))
                file.write(json.dumps({"image": f"{number}.jpg", "question": question, "answer": answer}) + "\n")
    return folder / "rows.jsonl"


def make_tokenizer() -> hf.PreTrainedTokenizerFast:
    """Train a tiny tokenizer that has Qwen's special tokens, and one token for each of the made-up words."""
    control = [f"<|{name}|>" for name in ("endoftext", "im_start", "im_end", *_MARKS.values())]
    trained = ByteLevelBPETokenizer()
    corpus = [prefix + word for word in (*WORDS, "user", "assistant") for prefix in ("", " ")]
    trained.train_from_iterator(corpus, min_frequency=1, special_tokens=control, show_progress=False)
    core = Tokenizer.from_str(trained.to_str())
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>", pad_token="<|endoftext|>")
