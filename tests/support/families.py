"""A tiny random model of each family, with its real processor class. `BUILDERS[name](folder)` saves one."""

import json
from importlib.metadata import distribution

import torch
import transformers as hf
from tokenizers.processors import TemplateProcessing

from tests.support.tiny import RESAMPLE, TEXT_SHAPE, make_tokenizer, save_tiny_idefics

VIT_SHAPE = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.2,
}

# trl has no copy of these templates. They have the real ones' layout: LLaVA-1.5's closes no answer.
LLAVA_TEMPLATE = (
    "{% for turn in messages %}{% if turn.role != 'system' %}{{ turn.role | upper }}: {% endif %}"
    "{% for part in turn.content if part.type == 'image' %}{{ '<image>\n' }}{% endfor %}"
    "{% for part in turn.content if part.type == 'text' %}{{ part.text + ' ' }}{% endfor %}"
    "{% endfor %}{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)
MLLAMA_TEMPLATE = (
    "{{ bos_token }}{% for turn in messages %}{{ '<|start_header_id|>' + turn.role + '<|end_header_id|>\n\n' }}"
    "{% for part in turn.content %}{{ '<|image|>' if part.type == 'image' else part.text }}{% endfor %}<|eot_id|>"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' }}{% endif %}"
)
INTERNVL_TEMPLATE = (
    "{% for turn in messages %}{{ '<|im_start|>' + turn.role + '\n' }}"
    "{% for part in turn.content %}"
    "{{ {'image': '<IMG_CONTEXT>\n', 'video': '<video>\n'}.get(part.type, part.text) }}{% endfor %}"
    "{{ '<|im_end|>\n' }}{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
ONEVISION_TEMPLATE = (
    "{% for turn in messages %}{{ '<|im_start|>' + turn.role + ' ' }}"
    "{% for part in turn.content if part.type != 'text' %}<{{ part.type }}>{% endfor %}"
    "{% for part in turn.content if part.type == 'text' %}{{ '\n' + part.text }}{% endfor %}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def real_template(name):
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text(encoding="utf-8")


def _text(tokenizer, **more):
    special = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("pad", "bos", "eos")}
    return {"vocab_size": len(tokenizer), **special, **TEXT_SHAPE, **more}


def _save(folder, processor, config, auto_class=hf.AutoModelForImageTextToText, wake=()):
    """`wake` names weights that start at zero, with which a model would ignore its image."""
    torch.manual_seed(0)
    model = auto_class.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith(tuple(wake)):
            torch.nn.init.normal_(parameter, mean=1.0 if parameter.numel() == 1 else 0.0, std=0.2)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def _idefics_tokenizer(bos):
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    control = ["<image>", "<video>", "<fake_token_around_image>", "<global-img>", *tiles]
    return make_tokenizer(control, bos=bos, eos="<end_of_utterance>")


def save_tiny_idefics3(folder):
    return save_tiny_idefics(folder, real_template("idefics3").replace("<|begin_of_text|>", "<s>"))


def save_tiny_smolvlm(folder):
    """A tile is 32 pixels and 4 tokens; an image is up to 2 x 2 tiles and an overview."""
    tokenizer = _idefics_tokenizer("<|im_start|>")
    images = hf.SmolVLMImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32}, resample=RESAMPLE)
    videos = hf.SmolVLMVideoProcessor(size={"longest_edge": 32}, max_image_size={"longest_edge": 32}, resample=RESAMPLE)
    processor = hf.SmolVLMProcessor(images, tokenizer, videos, image_seq_len=4, chat_template=real_template("smolvlm"))
    config = hf.SmolVLMConfig(
        text_config=_text(tokenizer, model_type="llama"),
        vision_config={**VIT_SHAPE, "image_size": 32, "patch_size": 8},
        scale_factor=2,
        image_token_id=processor.image_token_id,
        pad_token_id=tokenizer.pad_token_id,
        initializer_range=0.2,
    )
    return _save(folder, processor, config)


def _save_qwen(folder, config_class, processor_class, video_class, template, vision, **text):
    """A token is 16 x 16 pixels, and an image takes from 4 to 64."""
    marks = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    control = ["<|im_start|>", *(f"<|{token}|>" for token in marks.values())]
    tokenizer = make_tokenizer(control, bos=None, eos="<|im_end|>", pad="<|endoftext|>")
    tokenizer.add_tokens(["<think>", "</think>"])
    images = hf.Qwen2VLImageProcessor(patch_size=8)
    videos = video_class(patch_size=8, size={"shortest_edge": 16**2, "longest_edge": 4096 * 16**2})
    processor = processor_class(images, tokenizer, videos, chat_template=real_template(template))
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    config = config_class(
        text_config=_text(tokenizer, rope_parameters=rope, **text),
        vision_config={"depth": 2, "num_heads": 2, "patch_size": 8, "initializer_range": 0.2, **vision},
        **{f"{name}_token_id": tokenizer.convert_tokens_to_ids(f"<|{token}|>") for name, token in marks.items()},
    )
    _save(folder, processor, config)
    # The published Qwen2-VL models give their limits under these older names.
    saved = json.loads((folder / "processor_config.json").read_text())
    saved["image_processor"] |= {"min_pixels": 4 * 16**2, "max_pixels": 64 * 16**2}
    (folder / "processor_config.json").write_text(json.dumps(saved))
    return folder


_QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 32, "out_hidden_size": 32}


def save_tiny_qwen2_vl(folder, **text):
    classes = hf.Qwen2VLConfig, hf.Qwen2VLProcessor, hf.Qwen2VLVideoProcessor
    return _save_qwen(folder, *classes, "qwen2_5_vl", {"embed_dim": 16, "hidden_size": 32}, **text)


def save_tiny_qwen2_5_vl(folder, **text):
    classes = hf.Qwen2_5_VLConfig, hf.Qwen2_5_VLProcessor, hf.Qwen2VLVideoProcessor
    return _save_qwen(
        folder, *classes, "qwen2_5_vl", {**_QWEN_TOWER, "window_size": 32, "fullatt_block_indexes": [1]}, **text
    )


def save_tiny_qwen3_vl(folder, config_class=hf.Qwen3VLConfig, **text):
    classes = config_class, hf.Qwen3VLProcessor, hf.Qwen3VLVideoProcessor
    vision = {**_QWEN_TOWER, "num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}
    return _save_qwen(folder, *classes, "qwen3_vl", vision, head_dim=8, **text)


def save_tiny_qwen3_5(folder, config_class=hf.Qwen3_5Config, **text):
    classes = config_class, hf.Qwen3VLProcessor, hf.Qwen3VLVideoProcessor
    own = {
        **{"head_dim": 32, "layer_types": ["linear_attention", "full_attention"]},
        **{"linear_key_head_dim": 8, "linear_value_head_dim": 8},
        **{"linear_num_key_heads": 2, "linear_num_value_heads": 2},
    }
    return _save_qwen(folder, *classes, "qwen3_5_nothink", {**_QWEN_TOWER, "num_position_embeddings": 16}, **own | text)


_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}


def save_tiny_qwen3_vl_moe(folder, **text):
    return save_tiny_qwen3_vl(folder, hf.Qwen3VLMoeConfig, **_EXPERTS, **text)


def save_tiny_qwen3_5_moe(folder):
    return save_tiny_qwen3_5(folder, hf.Qwen3_5MoeConfig, **_EXPERTS, shared_expert_intermediate_size=24)


_PROJECTOR = ["linear_1.weight", "linear_2.weight"]


def _save_llava(folder, config_class, processor_class, images, template, **more):
    tokenizer = make_tokenizer(["<image>"])
    processor = processor_class(images, tokenizer, 8, "default", chat_template=template, num_additional_image_tokens=1)
    config = config_class(
        text_config=_text(tokenizer, model_type="llama"),
        vision_config={**VIT_SHAPE, "model_type": "clip_vision_model", "image_size": 24, "patch_size": 8},
        image_token_index=processor.image_token_id,
        **more,
    )
    return _save(folder, processor, config, wake=_PROJECTOR)


_CLIP_SIZES = {"size": {"shortest_edge": 24}, "crop_size": {"height": 24, "width": 24}}


def save_tiny_llava(folder):
    """Every image takes 9 tokens."""
    return _save_llava(folder, hf.LlavaConfig, hf.LlavaProcessor, hf.CLIPImageProcessor(**_CLIP_SIZES), LLAVA_TEMPLATE)


def save_tiny_llava_next(folder):
    """A tile is 24 pixels and 9 tokens; an image is an overview and up to 2 x 2 tiles."""
    grids = {"image_grid_pinpoints": [[24, 48], [48, 24], [48, 48]]}
    images, template = hf.LlavaNextImageProcessor(**_CLIP_SIZES, **grids), real_template("llava_next")
    return _save_llava(folder, hf.LlavaNextConfig, hf.LlavaNextProcessor, images, template, **grids)


def _chatml_tokenizer(control, bos=None, **named):
    control = ["<|im_start|>", *control, *named.values()]
    return make_tokenizer(control, bos=bos, eos="<|im_end|>", pad="<|endoftext|>", extra_special_tokens=named)


def save_tiny_llava_onevision(folder):
    """A tile is 24 pixels and 9 tokens; an image is an overview and up to 3 x 3 tiles, shrunk to the area of 4."""
    tokenizer = _chatml_tokenizer(["<image>", "<video>"])
    grids = {"image_grid_pinpoints": [[24 * rows, 24 * columns] for rows in (1, 2, 3) for columns in (1, 2, 3)]}
    images = hf.LlavaOnevisionImageProcessor(size={"height": 24, "width": 24}, **grids)
    both = {"vision_feature_select_strategy": "full", "vision_aspect_ratio": "anyres_max_4"}
    videos = hf.LlavaOnevisionVideoProcessor(size=dict(images.size))
    processor = hf.LlavaOnevisionProcessor(images, tokenizer, videos, 9, chat_template=ONEVISION_TEMPLATE, **both)
    tower = {"model_type": "siglip_vision_model", "image_size": 24, "patch_size": 8, "vision_use_head": False}
    config = hf.LlavaOnevisionConfig(
        text_config=_text(tokenizer, model_type="qwen2"),
        vision_config=VIT_SHAPE | tower,
        image_token_index=processor.image_token_id,
        video_token_index=processor.video_token_id,
        **grids | both,
    )
    return _save(folder, processor, config, wake=_PROJECTOR)


def save_tiny_internvl(folder):
    """A tile is 32 pixels and 4 tokens; an image is up to 6 tiles and an overview."""
    marks = {"start_image_token": "<img>", "end_image_token": "</img>", "context_image_token": "<IMG_CONTEXT>"}
    tokenizer = _chatml_tokenizer([], video_token="<video>", **marks)
    images = hf.GotOcr2ImageProcessor(size={"height": 32, "width": 32}, max_patches=6)
    processor = hf.InternVLProcessor(
        images, tokenizer, hf.InternVLVideoProcessor(size=dict(images.size)), 4, INTERNVL_TEMPLATE
    )
    config = hf.InternVLConfig(
        text_config=_text(tokenizer, model_type="qwen2"),
        vision_config={**VIT_SHAPE, "image_size": 32, "patch_size": 8},
        image_token_id=processor.image_token_id,
        image_seq_length=4,
    )
    return _save(folder, processor, config, wake=[*_PROJECTOR, "projection.weight"])


def save_tiny_mistral3(folder):
    """A token is 16 x 16 pixels, and an image takes up to 6 x 6. The template is without its long system text."""
    marks = ["INST", "/INST", "MODEL_SETTINGS", "/MODEL_SETTINGS", "IMG", "IMG_BREAK", "IMG_END"]
    tokenizer = make_tokenizer([f"[{mark}]" for mark in marks])
    template = real_template("mistral_medium_3_5").replace("default_system_message != ''", "false")
    images = hf.PixtralImageProcessor(size={"longest_edge": 96}, patch_size=8)
    processor = hf.PixtralProcessor(images, tokenizer, 8, 2, template)
    config = hf.Mistral3Config(
        text_config=_text(tokenizer, model_type="mistral", head_dim=8, sliding_window=None),
        vision_config={**VIT_SHAPE, "model_type": "pixtral", "image_size": 96, "patch_size": 8, "head_dim": 8},
        image_token_index=processor.image_token_id,
    )
    return _save(folder, processor, config, wake=[*_PROJECTOR, "merging_layer.weight"])


def save_tiny_lfm2_vl(folder):
    """A token is 8 x 8 pixels. An image takes up to 16, or if it is large up to 4 tiles of 16 and a thumbnail."""
    tiles = [f"<|img_row_{row}_col_{column}|>" for row in range(1, 5) for column in range(1, 5)]
    control = ["<image>", "<|image_start|>", "<|image_end|>", "<|img_thumbnail|>", *tiles]
    tokenizer = _chatml_tokenizer(control, bos="<|startoftext|>")
    images = hf.Lfm2VlImageProcessor(
        encoder_patch_size=4, tile_size=32, max_tiles=4, min_image_tokens=4, max_image_tokens=16
    )
    processor = hf.Lfm2VlProcessor(images, tokenizer, real_template("lfm2_2_5_vl"))
    layers = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
    config = hf.Lfm2VlConfig(
        text_config=_text(tokenizer, model_type="lfm2", block_auto_adjust_ff_dim=False, **layers),
        vision_config={**VIT_SHAPE, "patch_size": 4, "num_patches": 16, "vision_use_head": False},
        image_token_id=processor.image_token_id,
        projector_hidden_size=32,
    )
    return _save(folder, processor, config, wake=_PROJECTOR)


def _gemma_tokenizer(turn_tokens, **named):
    return make_tokenizer([*turn_tokens, *named.values()], bos="<bos>", eos="<eos>", extra_special_tokens=named)


def save_tiny_gemma3(folder):
    """Every image takes 9 tokens, which is more than the sliding window."""
    tokenizer = _gemma_tokenizer(
        ["<start_of_turn>", "<end_of_turn>"],
        boi_token="<start_of_image>",
        eoi_token="<end_of_image>",
        image_token="<image_soft_token>",
    )
    images = hf.Gemma3ImageProcessor(size={"height": 48, "width": 48})
    processor = hf.Gemma3Processor(images, tokenizer, real_template("gemma3"), image_seq_length=9)
    config = hf.Gemma3Config(
        text_config=_text(
            tokenizer,
            head_dim=8,
            query_pre_attn_scalar=8,
            sliding_window=7,
            num_hidden_layers=3,
            layer_types=["sliding_attention", "full_attention", "full_attention"],
        ),
        vision_config={**VIT_SHAPE, "image_size": 48, "patch_size": 8, "vision_use_head": False},
        mm_tokens_per_image=9,
        **{f"{name}_token_index": getattr(tokenizer, f"{name}_token_id") for name in ("boi", "eoi", "image")},
    )
    return _save(folder, processor, config, wake=["mm_input_projection_weight"])


def save_tiny_gemma4(folder, bidirectional="vision"):
    """An image takes up to 140 tokens. It has per-layer inputs, shared keys and values, and capped logits."""
    tokenizer = _gemma_tokenizer(
        ["<|turn>", "<turn|>", "<|video|>"],
        boi_token="<|image>",
        eoi_token="<image|>",
        image_token="<|image|>",
        boa_token="<|audio>",
        eoa_token="<audio|>",
        audio_token="<|audio|>",
    )
    patches = {"patch_size": 4, "pooling_kernel_size": 2}
    images = hf.Gemma4ImageProcessor(max_soft_tokens=140, image_seq_length=140, **patches)
    processor = hf.Gemma4Processor(
        hf.Gemma4AudioFeatureExtractor(),
        images,
        tokenizer,
        hf.Gemma4VideoProcessor(**patches),
        real_template("gemma4_v5"),
        140,
    )
    config = hf.Gemma4Config(
        text_config=_text(
            tokenizer,
            head_dim=8,
            global_head_dim=16,
            sliding_window=24,
            num_hidden_layers=3,
            layer_types=["sliding_attention", "full_attention", "full_attention"],
            num_kv_shared_layers=1,
            vocab_size_per_layer_input=len(tokenizer),
            hidden_size_per_layer_input=4,
            final_logit_softcapping=30.0,
            use_bidirectional_attention=bidirectional,
        ),
        vision_config={**VIT_SHAPE, **patches, "num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 280},
        video_token_id=processor.video_token_id,
        initializer_range=0.2,
        **{f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("boi", "eoi", "image", "audio")},
    )
    return _save(folder, processor, config)


def save_tiny_paligemma(folder):
    """PaliGemma 2. Every image takes 9 tokens, which is more than the sliding window. It has no chat template."""
    tokenizer = make_tokenizer([], bos="<bos>", eos="<eos>")
    images = hf.SiglipImageProcessor(size={"height": 24, "width": 24}, image_seq_length=9)
    processor = hf.PaliGemmaProcessor(images, tokenizer)
    # In transformers 5.15, only eager attention caps its scores.
    text = {"head_dim": 8, "query_pre_attn_scalar": 8, "sliding_window": 7, "attn_logit_softcapping": None}
    config = hf.PaliGemmaConfig(
        text_config=_text(tokenizer, model_type="gemma2", **text),
        vision_config={**VIT_SHAPE, "image_size": 24, "patch_size": 8, "vision_use_head": False},
        image_token_index=processor.image_token_id,
        projection_dim=32,
    )
    return _save(folder, processor, config, wake=["multi_modal_projector.linear.weight"])


def save_tiny_mllama(folder):
    """An image is one token in the text, and 4 tiles of 5 states for the cross-attention layer."""
    control = ["<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>", "<|image|>"]
    tokenizer = make_tokenizer(control, bos="<|begin_of_text|>", eos="<|eot_id|>")
    images = hf.MllamaImageProcessor(size={"height": 32, "width": 32})
    processor = hf.MllamaProcessor(images, tokenizer, MLLAMA_TEMPLATE)
    config = hf.MllamaConfig(
        text_config=_text(tokenizer, num_hidden_layers=3, cross_attention_layers=[1]),
        vision_config={
            **{name: value for name, value in VIT_SHAPE.items() if name != "num_attention_heads"},
            "attention_heads": 2,
            "num_global_layers": 1,
            "intermediate_layers_indices": [0],
            "vision_output_dim": 32,
            "image_size": 32,
            "patch_size": 16,
        },
        image_token_index=processor.image_token_id,
    )
    return _save(
        folder, processor, config, wake=["gate", "gate_attn", "gate_ffn", "patch_embedding.weight", "projector.weight"]
    )


def save_tiny_causal(folder, model_type, template="smollm2", **options):
    """With `template=None`, a base model: no chat template and no pad token."""
    if template:
        tokenizer = make_tokenizer(
            [], "<|im_start|>", "<|im_end|>", adds_bos=False, chat_template=real_template(template)
        )
    else:
        tokenizer = make_tokenizer([], pad=None)
    config = hf.AutoConfig.for_model(model_type, **_text(tokenizer, **options))
    return _save(folder, tokenizer, config, hf.AutoModelForCausalLM)


def save_tiny_llama(folder):
    return save_tiny_causal(folder, "llama")


def save_tiny_base_llama(folder):
    return save_tiny_causal(folder, "llama", template=None)


def _seq2seq_tokenizer(pattern, bos):
    tokenizer = make_tokenizer([], bos=bos, adds_bos=False)
    specials = [(token, tokenizer.convert_tokens_to_ids(token)) for token in filter(None, [bos, "</s>"])]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(pattern, special_tokens=specials)
    return tokenizer


def save_tiny_t5(folder, **options):
    tokenizer = _seq2seq_tokenizer("$A </s>", bos=None)
    config = hf.T5Config(
        vocab_size=len(tokenizer),
        **{"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4},
        **{"feed_forward_proj": "gated-gelu", "dropout_rate": 0.0, **options},
        pad_token_id=tokenizer.pad_token_id,
        eos_token_id=tokenizer.eos_token_id,
        decoder_start_token_id=tokenizer.pad_token_id,
    )
    return _save(folder, tokenizer, config, hf.AutoModelForSeq2SeqLM)


def save_tiny_bart(folder):
    """Its positions are absolute, and its targets begin with a BOS."""
    tokenizer = _seq2seq_tokenizer("<s> $A </s>", bos="<s>")
    sizes = {"layers": 2, "attention_heads": 4, "ffn_dim": 48}
    config = hf.BartConfig(
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
        **{f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("pad", "bos", "eos")},
        vocab_size=len(tokenizer),
        d_model=32,
        dropout=0.0,
        init_std=0.2,
        decoder_start_token_id=tokenizer.eos_token_id,
    )
    return _save(folder, tokenizer, config, hf.AutoModelForSeq2SeqLM)


VISION_BUILDERS = {
    "idefics3": save_tiny_idefics3,
    "smolvlm": save_tiny_smolvlm,
    "qwen2_vl": save_tiny_qwen2_vl,
    "qwen2_5_vl": save_tiny_qwen2_5_vl,
    "qwen3_vl": save_tiny_qwen3_vl,
    "qwen3_5": save_tiny_qwen3_5,
    "llava": save_tiny_llava,
    "gemma3": save_tiny_gemma3,
    "gemma4": save_tiny_gemma4,
    "mllama": save_tiny_mllama,
    "llava_next": save_tiny_llava_next,
    "llava_onevision": save_tiny_llava_onevision,
    "internvl": save_tiny_internvl,
    "mistral3": save_tiny_mistral3,
    "lfm2_vl": save_tiny_lfm2_vl,
    "paligemma": save_tiny_paligemma,
    "qwen3_vl_moe": save_tiny_qwen3_vl_moe,
    "qwen3_5_moe": save_tiny_qwen3_5_moe,
}
CAUSAL_BUILDERS = {"llama": save_tiny_llama, "base_llama": save_tiny_base_llama}
SEQ2SEQ_BUILDERS = {"t5": save_tiny_t5, "bart": save_tiny_bart}
BUILDERS = VISION_BUILDERS | CAUSAL_BUILDERS | SEQ2SEQ_BUILDERS

# These are put together as some other one is, so the slow tests that train for long or on two stacks leave them out.
_ALIKE = ("llava_onevision", "internvl", "mistral3", "lfm2_vl", "qwen3_vl_moe", "qwen3_5_moe")
UNLIKE = [name for name in BUILDERS if name not in _ALIKE]
