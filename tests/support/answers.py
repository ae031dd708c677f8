"""Answers from stock transformers and PEFT, one row at a time, written without the package."""

import re

from peft import PeftModel
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.support.reference import as_chat


def stock_answers(model, adapter, rows, folder, limit, tuned=True):
    processor, network = AutoProcessor.from_pretrained(adapter), AutoModelForImageTextToText.from_pretrained(model)
    network = PeftModel.from_pretrained(network, adapter) if tuned else network
    stop = processor.tokenizer.convert_tokens_to_ids("<end_of_utterance>")
    return [stock_answer(network, processor, row, folder, max_new_tokens=limit, eos_token_id=stop) for row in rows]


def stock_answer(network, processor, row, folder, **options):
    messages, images = as_chat({"answer": ""} | row)
    text = processor.apply_chat_template(messages[:-1], tokenize=False, add_generation_prompt=True)
    pictures = [[Image.open(folder / name).convert("RGB") for name in images]] if images else None
    inputs = processor(text=[text], images=pictures, add_special_tokens=False, return_tensors="pt")
    tokens = network.generate(**inputs, **options)[0, inputs["input_ids"].shape[1] :]
    return re.sub("<end_of_utterance>|<pad>", "", processor.decode(tokens)).strip()
