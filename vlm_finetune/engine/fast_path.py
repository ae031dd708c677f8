"""The four parts of the fast path, and which of them a run uses."""

from dataclasses import dataclass, field, replace

from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, MODEL_MAPPING, PreTrainedModel

from vlm_finetune.config.fast import FastSettings
from vlm_finetune.models.families.masks import mixer_type
from vlm_finetune.models.spec import ModelSpec

PARTS = ("vision_cache", "packing", "shared_prefix", "sparse_logits")
_SHORTCUTS_ON_THE_TREE = ("fused_layers", "merged_inputs", "varlen_attention")
SHORTCUTS_IN_THE_TOWER = ("onednn_products", "product_attention")
DECODING = "shared_decoding"
"""Generation on the tree. It stands among the dropped shortcuts where it is ruled out."""
_GENERATION_RULES = (
    *("bad_words_ids", "begin_suppress_tokens", "exponential_decay_length_penalty", "forced_bos_token_id"),
    *("forced_eos_token_id", "guidance_scale", "min_length", "min_new_tokens", "no_repeat_ngram_size"),
    *("sequence_bias", "suppress_tokens", "watermarking_config"),
)


@dataclass(frozen=True)
class FastPath:
    off: dict[str, str] = field(default_factory=dict)
    """The parts that are off, each with the reason."""
    shortcuts: tuple[str, ...] = ()
    dropped: dict[str, str] = field(default_factory=dict)
    """The shortcuts that the start-up comparison has ruled out, each with the reason."""
    errors: dict[str, float] = field(default_factory=dict, compare=False)
    """The relative errors that the start-up comparison measured: `logits`, and in training `loss` and `gradient`."""
    is_remembered: bool = field(default=False, compare=False)
    """The comparison was made by an earlier run."""

    def __contains__(self, part: str) -> bool:
        return part not in self.off

    @property
    def on(self) -> list[str]:
        return [part for part in PARTS if part in self]

    def takes(self, shortcut: str) -> bool:
        return shortcut in self.shortcuts and ("packing" in self or shortcut not in _SHORTCUTS_ON_THE_TREE)

    @property
    def taken(self) -> list[str]:
        return [shortcut for shortcut in self.shortcuts if self.takes(shortcut)]

    @property
    def decodes(self) -> bool:
        """Otherwise answers come from stock `generate`."""
        return "packing" in self and DECODING not in self.dropped

    def dropping(self, shortcut: str, reason: str) -> "FastPath":
        return replace(self, dropped=self.dropped | {shortcut: reason})

    def without(self, part: str, reason: str) -> "FastPath":
        off = {part: reason} | self.off
        if "packing" in off:
            off.setdefault("shared_prefix", off["packing"])
        return replace(self, off=off)


STOCK = FastPath(dict.fromkeys(PARTS, "--plain"))


def candidate_parts(spec: ModelSpec, settings: FastSettings, trains_vision: bool) -> FastPath:
    """The parts that are wanted and can be exact for this model. They have yet to be compared with the stock pass."""
    if settings.plain:
        return STOCK
    path = FastPath()
    if not spec.reads_images:
        path = path.without("vision_cache", "the model reads no images")
    elif trains_vision:
        path = path.without("vision_cache", "the vision side is trained, so its output changes")
    if spec.reads_images and (reason := spec.family.why_no_features(spec.processor) or _why_no_positions(spec)):
        path = path.without("vision_cache", reason).without("packing", reason)
    if reason := spec.family.why_no_packing(spec.config):
        path = path.without("packing", reason)
    for part in PARTS:
        if not getattr(settings, part):
            path = path.without(part, f"fast.{part} is false")
    if path.decodes and (kind := mixer_type(spec.config.get_text_config())):
        path = path.dropping(DECODING, f"the model's {kind} layers keep a state, which only stock generate carries")
    return path


def _why_no_positions(spec: ModelSpec) -> str | None:
    """Not every processor declares the token types of M-RoPE. In 16 bits, wrong positions can pass for noise."""
    classes = (each.get(type(spec.config), None) for each in (MODEL_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING))
    has_mrope = any(hasattr(each, "get_rope_index") for each in classes)
    return "it is not known how the model places images (M-RoPE)" if has_mrope and not spec.has_own_family else None


def why_no_decoding(model: PreTrainedModel) -> str | None:
    """For what a step after a short prompt would not show."""
    if "longrope" in str(getattr(model.config.get_text_config(), "rope_parameters", "")):
        return "the model's positions change with the longest row of a pass (LongRoPE)"
    rule = next((name for name in _GENERATION_RULES if getattr(model.generation_config, name, None)), None)
    return rule and f"the model's generation config sets {rule}, which only stock generate applies"
