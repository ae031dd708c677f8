"""Finds, with stock transformers and PEFT alone, why an architecture cannot be trained.

The table in the manual is written from the product's own messages, so it cannot show that a refusal is justified.
"""

import torch
import transformers as hf
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from PIL import Image

from tests.architectures import building


def obstacle(model_type, folder):
    """Return the reason for refusing this architecture, in the words of the table, or None if there is none."""
    building.save_description(model_type, folder)
    config = hf.AutoConfig.from_pretrained(folder)
    if config.is_encoder_decoder:
        return "it has an encoder and a decoder"
    if not issubclass(hf.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), object), hf.GenerationMixin):
        return "it does not write text token by token"
    processor = hf.AutoProcessor.from_pretrained(folder)
    if not hasattr(processor, "image_processor") or not getattr(processor, "image_token", None):
        return "its processor has no place for an image in a chat"
    if not _only_expands_images(processor):
        return "its processor does more to a chat than expand each image's token"
    if not _adapter_loads_back(config):
        return "PEFT would not load its adapter back"
    return None


def _only_expands_images(processor):
    """Return whether the processor takes a chat with an image token, keeps the text around it, and returns tensors."""
    before, after = "<|turn|>user\n", "What is it?<|end|>"
    text = f"{before}{processor.image_token}{after}"
    try:
        inputs = processor(
            text=[text], images=[[Image.new("RGB", (336, 112))]], add_special_tokens=False, return_tensors="pt"
        )
    except ValueError:
        return False
    decoded = processor.tokenizer.decode(inputs["input_ids"][0])
    keeps_text = decoded.startswith(before + "<") and decoded.endswith(">" + after)
    return keeps_text and all(isinstance(value, torch.Tensor) for value in inputs.values())


def _adapter_loads_back(config):
    with torch.device("meta"):
        model = hf.AutoModelForImageTextToText.from_config(config)
        language = set(model.get_decoder().modules())
        linear = [
            name for name, module in model.named_modules() if module in language and type(module) is torch.nn.Linear
        ]
        tuned = get_peft_model(model, LoraConfig(target_modules=[name for name in linear if name.endswith("_proj")]))
    saved = get_peft_model_state_dict(tuned, save_embedding_layers=False)
    return not set_peft_model_state_dict(tuned, saved).unexpected_keys
