"""What the rules of `shrinking` and `building` cannot know about an architecture.

Mostly it is a size that is a multiple of another, or a default config that does not fit its own default processor.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import transformers as hf

from tests.architectures.shrinking import EXPERTS, HEADS, WIDTH, WINDOW


@dataclass(frozen=True)
class Quirks:
    like: str | None = None
    """The architecture whose processor it uses."""
    start: dict = field(default_factory=dict)
    """Arguments of the default config."""
    config: dict = field(default_factory=dict)
    """Changes to the shrunk one."""
    images: dict = field(default_factory=dict)
    videos: dict = field(default_factory=dict)
    processor: dict = field(default_factory=dict)
    tokenizer: dict = field(default_factory=dict)
    image: str | None = None
    """What the chat template writes for an image."""
    tokens: tuple = ()
    named_tokens: dict = field(default_factory=dict)
    ids: dict = field(default_factory=dict)
    """The token whose id a setting of the config holds."""
    vocabulary: Callable = lambda vocabulary, config: {}
    """Changes to the config that need the tokens' ids."""
    reads_no_images: bool = False
    saves_old_names: bool = True


def _text(**changes):
    return {"text_config": changes}


def _vision(**changes):
    return {"vision_config": changes}


_ROPE = {"rope_type": "default", "rope_theta": 100.0}
_CODES = {"channel_multiplier": [1, 1], "attn_resolutions": [], "num_res_blocks": 1}
_SAM = {"image_size": 256, "window_size": 4}
_AUDIO_MARKS = {"boa_token": "<boa>", "eoa_token": "<eoa>"}
_MOLMO = {"image_patch_id": "<im_patch>", "image_start": "<im_start>", "image_end": "<im_end>"}
_OMNI = {
    "image": "<vision_bos_token><image_token><vision_eos_token>",
    "config": {"vision_start_token_id": 0},
    "ids": {"vision_start": "<vision_bos_token>"},
}

QUIRKS = {
    "apertus1p5": Quirks(
        config=_vision(**_CODES, codebook_size=16, spatial_scale_factor=2) | {"audio_config": {"codebook_size": 16}},
        images={"spatial_factor": 2, "size": {"min_pixels": 16**2, "max_pixels": 24**2}},
        vocabulary=lambda ids, config: {
            "image_token_offset": len(ids),
            "audio_token_offset": len(ids) + 16,
            "text_config": config["text_config"] | {"vocab_size": len(ids) + 32},
        },
    ),
    "aria": Quirks(config=_vision(image_size=490, patch_size=14), images={"max_image_size": 490}),
    "aya_vision": Quirks(config=_vision(image_size=112), processor={"img_size": 112, "patch_size": 28}),
    "chameleon": Quirks(
        config={"vq_config": _CODES | {"num_embeddings": 8, "resolution": 16}},
        images={"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}},
        processor={"image_seq_length": 64},
        tokens=tuple(f"IMGIMG{letter}Z" for letter in "ABCDEFGH"),
        vocabulary=lambda ids, _: {"vocabulary_map": ids},
    ),
    "cohere_compass": Quirks(config=_text(rope_parameters={"full_attention": _ROPE | {"mrope_section": [2, 2, 4]}})),
    "cosmos3_edge": Quirks(tokenizer={"return_mm_token_type_ids": True}),
    "cosmos3_omni": Quirks(like="qwen3_vl"),
    "deepseek_ocr2": Quirks(config=_text(mlp_layer_types=["dense", "sparse"], num_experts_per_tok=2)),
    "deepseek_vl": Quirks(config=_vision(image_size=64), processor={"num_image_tokens": 16}),
    "deepseek_vl_hybrid": Quirks(
        config=_vision(image_size=64) | {"high_res_vision_config": _SAM},
        images={"high_res_size": {"height": 256, "width": 256}},
        processor={"num_image_tokens": 16},
    ),
    "diffusion_gemma": Quirks(
        like="gemma4",
        named_tokens=_AUDIO_MARKS,
        start=_vision(),
        config=_text(num_experts=EXPERTS, top_k_experts=2, moe_intermediate_size=WIDTH),
    ),
    "dots3_note": Quirks(config=_text(head_dim=WIDTH), images={"temporal_patch_size": 1}),
    "emu3": Quirks(
        config={"vq_config": _CODES | {"codebook_size": 8, "channel_multiplier": [1] * 4}},
        tokens=("<|extra_200|>", *(f"<|visual token {code:06}|>" for code in range(8))),
        named_tokens={"image_token": "<image>"},
        images={"min_pixels": 32**2, "max_pixels": 48**2},
        vocabulary=lambda ids, _: {"vocabulary_map": ids},
    ),
    "ernie4_5_vl_moe": Quirks(videos={"draw_on_frames": False}),
    "fast_vlm": Quirks(like="llava", processor={"patch_size": 64}),
    "fuyu": Quirks(ids={"image": "|SPEAKER|"}),
    "gemma4_unified": Quirks(start=_vision(), named_tokens=_AUDIO_MARKS),
    "glm4v_moe": Quirks(like="glm4v"),
    "glm_ocr": Quirks(like="glm46v"),
    "glmga": Quirks(like="glm46v"),
    "granite4_vision": Quirks(
        config={"downsample_rate": "1/2", "deepstack_layer_map": [[-1, 0]], "spatial_target_layers": [1] * 4}
        | {"image_grid_pinpoints": [[64, 128], [128, 64]]}
        | _vision(image_size=64, patch_size=16, hidden_size=64)
        | {"qformer_config": {"hidden_size": 64, "encoder_hidden_size": 64}},
        images={"image_grid_pinpoints": [[64, 128], [128, 64]]},
        processor={"downsample_rate": "1/2"},
    ),
    "hunyuan_vl": Quirks(
        config=_text(head_dim=WIDTH // HEADS, rope_parameters={"mrope_section": [2, 2, 2, 2]}),
        image="<image_start_token><image_token><image_end_token>",
        ids={"im_start_id": "<image_start_token>", "im_end_id": "<image_end_token>", "im_newline_id": "<spare>"},
    ),
    "kimi_k25": Quirks(images={"max_patches": 64}),
    "llama4": Quirks(config=_vision(image_size=56, intermediate_size=4 * WIDTH)),
    "llava_onevision1_5": Quirks(images={"temporal_patch_size": 1}),
    "minicpmv4_7": Quirks(
        ids={f"{mark}_id": f"<{mark}_token>" for mark in ("image_start", "image_end", "slice_start", "slice_end")}
        | {"newline_id": "Ċ"}
    ),
    "mistral4": Quirks(reads_no_images=True),
    "molmo2": Quirks(ids=_MOLMO),
    "molmo3": Quirks(ids={"image_patch_id": "<image_patch_token>", "image_low_res_id": "<image_low_res_token>"}),
    "muse_glimmer": Quirks(config={"out_hidden_size": 4 * WIDTH}),
    "muse_spark": Quirks(
        config={
            "out_hidden_size": 4 * WIDTH,
            "audio_config": {
                "num_hidden_layers": 2,
                "patch_sizes": [2, 2],
                "hidden_sizes": [WIDTH] * 2,
                "depths": [1, 1],
            },
        }
    ),
    "nemotron_h_omni": Quirks(processor={"feature_extractor": hf.WhisperFeatureExtractor()}),
    "ovis2": Quirks(
        config=_vision(image_size=56),
        processor={"image_seq_length": 16},
        vocabulary=lambda ids, _: {
            "visual_indicator_token_ids": [ids[f"<IMG_{mark}>"] for mark in ("START", "GRID", "COL", "ROW", "END")]
        },
    ),
    "perception_lm": Quirks(processor={"patch_size": 14}),
    "qianfan_ocr": Quirks(image="<image>", config=_vision(image_size=[56, 56]), processor={"image_seq_length": 4}),
    "qwen2_5_omni_thinker": Quirks(like="qwen2_5_omni", **_OMNI),
    "qwen3_omni_moe_thinker": Quirks(like="qwen3_omni_moe", **_OMNI),
    # With few heads, the indexer gives many groups a score of zero, and breaks these ties by chance.
    **dict.fromkeys(("qwen4", "qwen4_moe"), Quirks(config=_text(indexer_n_heads=32))),
    "qwen4_exp": Quirks(
        config=_text(
            indexer_n_heads=HEADS,
            indexer_kv_heads=1,
            indexer_head_dim=WIDTH // HEADS,
            indexer_budget=WINDOW,
            indexer_compress_ratio=4,
        )
    ),
    "shieldgemma2": Quirks(
        like="gemma3",
        saves_old_names=False,
        config=_vision(image_size=64) | {"mm_tokens_per_image": 16},
        processor={"image_seq_length": 16},
    ),
    "step3p7": Quirks(config=_text(sliding_window=WINDOW), images={"patch_size": 504}),
    "vipllava": Quirks(processor={"vision_feature_select_strategy": "default"}),
}
