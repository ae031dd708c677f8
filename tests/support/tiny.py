"""Tiny random models with the real processor classes, built offline."""

import torch
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import (
    Idefics3Config,
    Idefics3ForConditionalGeneration,
    Idefics3ImageProcessor,
    Idefics3Processor,
    PreTrainedTokenizerFast,
)
from transformers.utils import is_torchvision_greater_or_equal

HAS_LANCZOS = is_torchvision_greater_or_equal("0.27")
# Without it, stock processors give other pixels than ours, which are those of the newer torchvision.
RESAMPLE = Image.Resampling.LANCZOS if HAS_LANCZOS else Image.Resampling.BICUBIC

CORPUS = [
    "User: Assistant: System: user assistant system model What is it? What colour is this? Describe the image.",
    "red green blue black white yes no one two three A grid of squares. Many. Say hi. Hi! How many are there?",
]

# No generation markers, a BOS of its own, and a newline after the end-of-turn token.
IDEFICS_TEMPLATE = (
    "{{ bos_token }}{% for turn in messages %}{{ turn.role | capitalize }}:"
    "{% if turn.content[0].type != 'image' %}{{ ' ' }}{% endif %}"
    "{% for part in turn.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "{{ '<end_of_utterance>\n' }}{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)

# Weights large enough that a wrong mask or image shows in the loss.
TEXT_SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
}


def make_tokenizer(control_tokens, bos="<s>", eos="</s>", pad="<pad>", adds_bos=True, **options):
    """Byte-level BPE, so that any text can be written and read back."""
    specials = list(dict.fromkeys(filter(None, [pad, bos, eos, *control_tokens])))
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    core.train_from_iterator(
        CORPUS,
        trainers.BpeTrainer(vocab_size=500, special_tokens=specials, initial_alphabet=alphabet, show_progress=False),
    )
    if bos and adds_bos:
        core.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=[(bos, core.token_to_id(bos))])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token=bos, eos_token=eos, pad_token=pad, **options)


def save_tiny_idefics(
    folder, template=IDEFICS_TEMPLATE, seed=0, pad="<pad>", tower_layers=1, resample=RESAMPLE, **text_options
):
    """A tile is 32 pixels and 4 tokens; an image is up to 2 x 2 tiles and an overview."""
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    tokenizer = make_tokenizer(
        ["<image>", "<fake_token_around_image>", "<global-img>", *tiles], eos="<end_of_utterance>", pad=pad
    )
    images = Idefics3ImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32}, resample=resample)
    Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=template).save_pretrained(folder)
    config = Idefics3Config(
        text_config={
            "model_type": "llama",
            "vocab_size": len(tokenizer),
            "pad_token_id": tokenizer.pad_token_id,
            **TEXT_SHAPE,
            **text_options,
        },
        vision_config={
            "hidden_size": 16,
            "intermediate_size": 32,
            "num_hidden_layers": tower_layers,
            "num_attention_heads": 2,
            "image_size": 32,
            "patch_size": 8,
            "initializer_range": 0.2,
        },
        scale_factor=2,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
        initializer_range=0.2,
    )
    torch.manual_seed(seed)
    Idefics3ForConditionalGeneration(config).save_pretrained(folder)
    return folder
