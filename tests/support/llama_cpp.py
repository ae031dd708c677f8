"""The real llama.cpp, which `make install-llama-cpp` installs."""

import base64
import shlex
from contextlib import contextmanager
from importlib import import_module

import pytest
from transformers import AutoTokenizer, PreTrainedTokenizerFast, Qwen2Tokenizer

from tests.support import families, tiny
from vlm_finetune.commands.export.gguf.converter import find_converter
from vlm_finetune.commands.export.gguf.server import Command, serving
from vlm_finetune.utils.errors import UserError


def converter_or_skip():
    try:
        return find_converter(None)
    except UserError:
        pytest.skip("no llama-server with its converter is on the PATH")


def open_gguf(path, mode="r"):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(converter_or_skip().parent / "gguf-py")
        return import_module("gguf").GGUFReader(path, mode)


def smol_vocabulary():
    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct").backend_tokenizer


def qwen_vocabulary():
    """llama.cpp's source has it for tests of its own."""
    if not (path := converter_or_skip().parent / "models/ggml-vocab-qwen2.gguf").is_file():
        pytest.skip("the converter is not in a checkout")
    fields = open_gguf(path).fields
    tokens, merges = (fields[f"tokenizer.ggml.{name}"].contents() for name in ("tokens", "merges"))
    numbers = {token: number for number, token in enumerate(tokens[: tokens.index("<|endoftext|>")])}
    return Qwen2Tokenizer(numbers, [tuple(merge.split(" ")) for merge in merges]).backend_tokenizer


def save_convertible(build, folder, core, **options):
    """A tiny model with a real vocabulary, since the converter refuses a tokenizer that it has never seen."""

    def known_tokenizer(control_tokens, bos="<s>", eos="</s>", pad="<pad>", adds_bos=True, **more):
        core.add_special_tokens(list(filter(None, [pad, bos, eos, *control_tokens])))
        return PreTrainedTokenizerFast(tokenizer_object=core, bos_token=bos, eos_token=eos, pad_token=pad, **more)

    with pytest.MonkeyPatch.context() as patch:
        for module in (families, tiny):
            patch.setattr(module, "make_tokenizer", known_tokenizer)
        return build(folder, **options)


def printed_command(output):
    words = shlex.split(output.partition("Serve it:\n")[2].splitlines()[0])
    start = next(place for place, word in enumerate(words) if word.endswith("llama-server"))
    return Command(words[start:], dict(word.split("=") for word in words[:start]))


def question(*parts):
    """Each part is text, or an image's path."""

    def part(value):
        if isinstance(value, str):
            return {"type": "text", "text": value}
        url = f"data:image/png;base64,{base64.b64encode(value.read_bytes()).decode()}"
        return {"type": "image_url", "image_url": {"url": url}}

    return {"role": "user", "content": list(map(part, parts))}


@contextmanager
def chat(command):
    """Gives a function from a question's parts to llama-server's reply."""
    with serving(command) as server:
        yield lambda *parts, **options: server.ask("/v1/chat/completions", {"messages": [question(*parts)], **options})
