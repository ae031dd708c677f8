"""Any family's stock loss and answers, one row at a time, written without the package."""

from dataclasses import dataclass

import pytest
import torch
import transformers as hf
from peft import PeftModel
from PIL import Image

from tests.support.data import write_jsonl
from tests.support.reference import as_chat, relative_error
from tests.support.runs import make_settings
from tests.support.steps import one_step


@dataclass(frozen=True)
class Frame:
    """What a model writes before and after the text of an answer."""

    before: str
    after: str
    appended: bool = False
    """The template leaves `after` out."""


_IDEFICS, _CHATML = Frame(" ", "<end_of_utterance>"), Frame("", "<|im_end|>")
FRAMES = {
    "idefics3": _IDEFICS,
    "smolvlm": _IDEFICS,
    "qwen2_vl": _CHATML,
    "qwen2_5_vl": _CHATML,
    "qwen3_vl": _CHATML,
    "qwen3_5": _CHATML,
    "llava": Frame(" ", "</s>", appended=True),
    "gemma3": Frame("", "<end_of_turn>"),
    "gemma4": Frame("", "<turn|>"),
    "mllama": Frame("", "<|eot_id|>"),
    "llava_next": Frame(" ", "</s>"),
    **dict.fromkeys(["llava_onevision", "internvl", "lfm2_vl", "qwen3_vl_moe", "qwen3_5_moe"], _CHATML),
    "paligemma": Frame("", "<eos>"),
    "mistral3": Frame("", "</s>"),
    "llama": _CHATML,
    "base_llama": Frame(" ", "</s>"),
    "t5": Frame("", "</s>"),
    "bart": Frame("<s>", "</s>"),
}


class Stock:
    """A saved adapter, as a user loads it with transformers and PEFT. A seq2seq row has one question."""

    def __init__(self, model, adapter, frame, images):
        config = hf.AutoConfig.from_pretrained(model)
        self.frame, self.images = frame, images
        self.is_seq2seq = config.is_encoder_decoder
        self.is_vision = type(config) in hf.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        self.has_prefix = config.model_type == "paligemma"
        text_class = hf.AutoModelForSeq2SeqLM if self.is_seq2seq else hf.AutoModelForCausalLM
        base = (hf.AutoModelForImageTextToText if self.is_vision else text_class).from_pretrained(model)
        self.model = (PeftModel.from_pretrained(base, adapter, is_trainable=True) if adapter else base).eval()
        self.processor = hf.AutoProcessor.from_pretrained(adapter or model)
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)

    def backward(self, rows):
        """The mean loss over the rows' supervised tokens, and their number."""
        batches = [self._labelled(*as_chat(row)) for row in rows]
        counts = [int((batch["labels"] != -100).sum()) for batch in batches]
        losses = [self.model(**batch).loss * count for batch, count in zip(batches, counts, strict=True)]
        loss = sum(losses) / sum(counts)
        loss.backward()
        return loss.item(), sum(counts)

    def answer(self, row, max_new_tokens):
        messages, images = as_chat(row)
        inputs = self._inputs(messages[:-1], images, add_generation_prompt=True)
        ends = [self.tokenizer.convert_tokens_to_ids(self.frame.after), self.tokenizer.eos_token_id]
        tokens = self.model.generate(**inputs, do_sample=False, max_new_tokens=max_new_tokens, eos_token_id=ends)
        start = 1 if self.is_seq2seq else inputs["input_ids"].shape[1]
        framing = [*ends, self.tokenizer.pad_token_id, *([self.tokenizer.bos_token_id] if self.is_seq2seq else [])]
        return self.tokenizer.decode([token for token in tokens[0, start:].tolist() if token not in framing]).strip()

    def _labelled(self, messages, images):
        """An answer's text must stand only once in its row."""
        answers = [message["content"][0]["text"] for message in messages if message["role"] == "assistant"]
        if self.is_seq2seq:
            labels = self.tokenizer(text_target=answers[-1], return_tensors="pt")["input_ids"]
            return {**self._inputs(messages[:-1], images), "labels": labels}
        if self.has_prefix:
            return self._prefixed(messages[:-1], images, answers[-1])
        inputs = self._inputs(messages, images)
        ids, labels = inputs["input_ids"][0].tolist(), torch.full_like(inputs["input_ids"], -100)
        for answer in answers:
            wanted = self.tokenizer.encode(self.frame.before + answer + self.frame.after, add_special_tokens=False)
            (start,) = (place for place in range(len(ids)) if ids[place : place + len(wanted)] == wanted)
            labels[0, start : start + len(wanted)] = torch.tensor(wanted)
        return {**inputs, "labels": labels}

    def _prefixed(self, messages, images, answer=None):
        """PaliGemma's own way, with no template. Its processor insists on an image, whose tokens are then cut off."""
        texts = ["".join(part.get("text", "") for part in message["content"]) for message in messages]
        prompt = "\n".join(text + "<eos>" * (number % 2) for number, text in enumerate(texts))
        pictures = [Image.open(self.images / name).convert("RGB") for name in images] or [Image.new("RGB", (9, 9))]
        text = "<image>" * len(pictures) + prompt
        inputs = dict(self.processor(text=[text], images=[pictures], suffix=answer, return_tensors="pt"))
        if not images:
            del inputs["pixel_values"]
            inputs = {name: value[:, self.processor.image_seq_length :] for name, value in inputs.items()}
        return {name: value for name, value in inputs.items() if answer or name != "labels"}

    def _inputs(self, messages, images, **options):
        if self.has_prefix:
            return self._prefixed(messages, images)
        if self.is_seq2seq:
            return self.tokenizer(messages[-1]["content"][0]["text"], return_tensors="pt")
        pictures = (Image.open(self.images / name).convert("RGB") for name in images)

        def content(message):
            if not self.is_vision:
                return message["content"][0]["text"]
            end = self.frame.after * (self.frame.appended and message["role"] == "assistant")
            return [
                part | ({"image": next(pictures)} if part["type"] == "image" else {"text": part["text"] + end})
                for part in message["content"]
            ]

        messages = [message | {"content": content(message)} for message in messages]
        return self.processor.apply_chat_template(
            messages, tokenize=True, return_dict=True, return_tensors="pt", **options
        )


def step_equals_stock(model, frame, rows, folder, **values):
    """Assert that one step over the rows has the stock loss and gradients. Returns the module and the gradients."""
    settings = make_settings(model, write_jsonl(folder / "rows.jsonl", rows), data__gbs=len(rows), **values)
    module, gradients = one_step(settings)
    module.save(folder / "adapter")
    stock = Stock(model, folder / "adapter", frame, folder)
    loss, tokens = stock.backward(rows)

    assert module.latest_metrics["supervised_tokens"] == tokens
    assert module.latest_metrics["loss"] == pytest.approx(loss, rel=1e-4)
    expected = {name: each.grad for name, each in stock.model.get_base_model().named_parameters() if each.requires_grad}
    assert gradients.keys() == expected.keys()
    for name, gradient in expected.items():
        if gradient is None or not gradient.any():
            assert not gradients[name].any(), name
        else:
            assert relative_error(gradients[name], gradient) < 1e-4, name
    return module, gradients
