"""Describes the fast path: which optimizations a run uses, and why the others are off.

The fast path gives the same log-probabilities and gradients as the stock forward pass of transformers. It has four
parts, each of which avoids some work:

- `vision_cache` encodes each image once, and reuses its features.
- `packing` puts a batch's rows into one sequence, with no padding.
- `shared_prefix` computes tokens once when several rows begin with them.
- `sparse_logits` computes logits only at the positions that have a label.

It also has shortcuts, which are faster kernels. `kernels/shortcuts.py` lists them.
"""

from dataclasses import dataclass, field, replace

from transformers import PreTrainedModel

from vlm_finetune.config import Settings
from vlm_finetune.models.spec import ModelSpec

PARTS = ("vision_cache", "packing", "shared_prefix", "sparse_logits")
_SHORTCUTS_ON_THE_TREE = ("fused_layers", "merged_inputs", "varlen_attention")
DECODING = "shared_decoding"
"""The name of generation on the prefix tree. When that cannot be used, this name is a key of `FastPath.dropped`."""
_GENERATION_RULES = (
    "bad_words_ids",
    "begin_suppress_tokens",
    "exponential_decay_length_penalty",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "guidance_scale",
    "min_length",
    "min_new_tokens",
    "no_repeat_ngram_size",
    "sequence_bias",
    "suppress_tokens",
    "watermarking_config",
)
"""The options of a generation config that only stock `generate` applies."""


@dataclass(frozen=True)
class FastPath:
    """Says which parts and shortcuts a network uses. `"packing" in path` tests whether a part is on."""

    off: dict[str, str] = field(default_factory=dict)
    """The parts that are off, each with the reason."""
    shortcuts: tuple[str, ...] = ()
    """The shortcuts that were chosen. Some also need packing, so ask `takes` whether one is in use."""
    dropped: dict[str, str] = field(default_factory=dict)
    """The shortcuts that the start-up comparison has ruled out, each with the reason."""
    errors: dict[str, float] = field(default_factory=dict, compare=False)
    """The relative errors that the start-up comparison measured: `logits`, and in training `loss` and `gradient`."""
    conditions: str | None = field(default=None, compare=False, repr=False)
    """A digest of the model and the settings under which `speed_up` checked this path, or None before that."""

    def __contains__(self, part: str) -> bool:
        return part not in self.off

    @property
    def on(self) -> list[str]:
        """Return the names of the parts that are on."""
        return [part for part in PARTS if part in self]

    def takes(self, shortcut: str) -> bool:
        """Return whether this shortcut is in use."""
        return shortcut in self.shortcuts and ("packing" in self or shortcut not in _SHORTCUTS_ON_THE_TREE)

    @property
    def taken(self) -> list[str]:
        """Return the names of the shortcuts that are in use."""
        return [shortcut for shortcut in self.shortcuts if self.takes(shortcut)]

    @property
    def decodes(self) -> bool:
        """Return whether answers are generated on the prefix tree. If not, they come from stock `generate`."""
        return "packing" in self and DECODING not in self.dropped

    def dropping(self, shortcut: str, reason: str) -> "FastPath":
        """Return a copy that records why a shortcut, or decoding on the tree, is ruled out."""
        return replace(self, dropped=self.dropped | {shortcut: reason})

    def without(self, part: str, reason: str) -> "FastPath":
        """Return a copy with this part switched off. Without packing, shared prefixes are off too."""
        off = {part: reason} | self.off
        if "packing" in off:
            off.setdefault("shared_prefix", off["packing"])
        return replace(self, off=off)


STOCK = FastPath(dict.fromkeys(PARTS, "--plain"))
"""The path with every optimization off, which runs the model as transformers does."""


def candidate_parts(spec: ModelSpec, settings: Settings, trains_whole_tower: bool) -> FastPath:
    """Return the parts that the settings ask for and that can be exact for this model. They are not checked yet.

    `trains_whole_tower` says that the vision side is trained, and has no frozen part whose output could be stored.
    """
    if settings.fast.plain:
        return STOCK
    if settings.data.collate_fn is not None:
        return FastPath(dict.fromkeys(PARTS, "data.collate_fn makes the batches"))
    path = FastPath()
    if not spec.reads_images:
        path = path.without("vision_cache", "the model reads no images")
    else:
        if trains_whole_tower:
            path = path.without("vision_cache", "the whole vision tower is trained, so its output changes")
        reason = spec.family.why_no_features(spec.processor, spec.config)
        if reason:
            path = path.without("vision_cache", reason).without("packing", reason)
    reason = spec.family.why_no_packing(spec.config)
    if reason:
        path = path.without("packing", reason)
    for part in PARTS:
        if not getattr(settings.fast, part):
            path = path.without(part, f"fast.{part} is false")
    return path


def why_no_decoding(model: PreTrainedModel) -> str | None:
    """Return why this model must generate with stock `generate`, or None if it can decode on the prefix tree.

    These are the differences that the start-up comparison would miss, since it decodes one step after a short prompt.
    """
    if "longrope" in str(getattr(model.config.get_text_config(), "rope_parameters", "")):
        return "the model's positions change with the longest row of a pass (LongRoPE)"
    for rule in _GENERATION_RULES:
        if getattr(model.generation_config, rule, None):
            return f"the model's generation config sets {rule}, which only stock generate applies"
    return None
