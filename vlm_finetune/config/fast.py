"""The parts of the fast path."""

from dataclasses import dataclass

from vlm_finetune.config.section import Section, setting


@dataclass(kw_only=True, slots=True)
class FastSettings(Section):
    plain: bool = setting(False, "The stock forward pass: padded, no cache, no sharing", flag="--plain")
    vision_cache: bool = setting(True, "Encode each distinct image once")
    packing: bool = setting(True, "Run a micro-batch as one sequence, without padding")
    shared_prefix: bool = setting(True, "Compute each distinct prefix once")
    sparse_logits: bool = setting(True, "Compute logits only where there is a label, in chunks")
    shortcuts: bool = setting(True, "Use cheaper kernels for the same results, such as fused LoRA layers")
    compile: bool = setting(False, "One more shortcut: torch.compile for the language model's MLPs and norms")
    cache_dir: str | None = setting(None, "Where vision features are kept", flag="--cache-dir", metavar="DIR")
    cache_gb: float | None = setting(
        None, "Cap on stored features; by default 20 GB or half the free disk, whichever is less", minimum=0
    )
