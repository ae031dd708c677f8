"""Declares the settings that say which model is tuned, and which of its weights."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from vlm_finetune.config.section import INDEX, INPUTS, NOTHING, PREDICTIONS, RESUME, OpenSection, Section, setting
from vlm_finetune.utils.imports import import_bitsandbytes

FAMILY_TABLE = 3
USUAL_IMAGE_TOKENS = 1024
MAX_STRETCH = 3.0
Precision = Literal["auto", "bf16", "fp16", "fp32"]
BoxConvention = Literal[
    "plain", "gemma", "internvl", "lfm2", "lfm2.5", "llava", "paligemma", "qwen2", "qwen2.5", "qwen3"
]

_UNSUPPORTED_LORA = ("alora_invocation_tokens", "arrow_config", "kasa_config", "megatron_config", "monteclora_config")
_LORA_INITS = ("gaussian", "mica", "nora", "olora", "orthogonal", "pissa")
_LORA_INITS_FROM_DATA = ("astra", "corda", "eva", "loftq", "lora_ga")


def _quantising(default: Any, help: str, usage: str = "") -> Any:
    """Declare one of the settings of quantisation. Saved files record them together, as `quantisation`."""
    return setting(default, help, RESUME | PREDICTIONS, usage, saved_as=("The quantisation", "quantisation"))


@dataclass(kw_only=True, slots=True)
class ModelSettings(Section):
    """Contains the settings that choose the model, its precision, and the parts of it that are trained."""

    name: str = setting(
        "HuggingFaceTB/SmolVLM-256M-Instruct",
        "The model to fine-tune: a Hub id or a folder",
        INPUTS,
        "--model MODEL",
        is_path=True,
    )
    revision: str | None = setting(None, "The branch, tag or commit of the model on the Hub", INPUTS)
    init_from: str | None = setting(
        None, "Start from the weights of this run or PEFT adapter", INPUTS, "--init-from RUN|ADAPTER", is_path=True
    )
    chat_template: str | None = setting(
        None, "A Jinja file to use in place of the model's chat template", INPUTS, "--chat-template FILE", is_path=True
    )
    trust_remote_code: bool = setting(
        False, "Run the Python code that the model ships, or that a saved recipe names", NOTHING, "--trust-remote-code"
    )
    attn_implementation: str | None = setting(
        None, "The attention implementation of the stock forward pass, such as eager or sdpa", NOTHING
    )
    precision: Precision = setting(
        "auto",
        "The data type to compute in; auto picks one that suits the device and the model",
        PREDICTIONS,
        "--precision",
    )
    max_image_tokens: int | None = setting(
        None,
        "The most tokens that one image may become; by default 1024, or more where the model's family needs it",
        INDEX | RESUME | PREDICTIONS,
        "--max-image-tokens",
        minimum=1,
    )
    box_convention: BoxConvention | None = setting(
        None,
        "The format in which the model writes boxes; by default that of its family",
        INDEX | RESUME | PREDICTIONS,
        "--box-convention",
    )
    max_stretch: float | None = setting(
        MAX_STRETCH,
        "Pad an image that the processor would stretch by more than this factor; null gives the pixels of earlier runs",
        INDEX | RESUME,
        minimum=1,
        below=100_000,
    )
    family: Any = setting(
        None,
        "Your subclass of Family, or an instance of it, for a model that is not built in",
        INDEX | RESUME | PREDICTIONS,
        "--family FILE.py:NAME",
        is_code=True,
    )
    family_table: int = setting(
        FAMILY_TABLE,
        "The version of the built-in table of model families; a saved run keeps the one that it began with",
        RESUME,
        minimum=1,
    )
    template_date: str | None = setting(
        None, "The date, as YYYY-MM-DD, for a chat template that writes one; by default the day the run began", NOTHING
    )
    always_append_eos: bool = setting(
        False, "End each answer with EOS, and accept control tokens in answers, as release 0.1 did", NOTHING
    )
    train_vision: bool = setting(False, "Add LoRA to the vision tower too", RESUME, "--train-vision")
    gradient_checkpointing: bool | None = setting(
        None,
        "Recompute every layer in the backward pass, to save memory; by default a GPU does so for as few as it needs",
        NOTHING,
        "--gradient-checkpointing",
    )
    train_connector: bool = setting(
        False,
        "Also train all weights of the connector between the vision tower and the language model",
        RESUME,
        "--train-connector",
    )
    train_vision_layers: int | None = setting(
        None,
        "Also train the connector and this many of the vision tower's last layers, from features stored before them",
        RESUME,
        "--train-vision-layers N",
        minimum=0,
    )
    full: bool = setting(False, "Train all weights, with no adapter", RESUME, "--full")
    freeze_vision: bool = setting(
        False,
        "With --full, keep the vision tower and the connector frozen",
        RESUME,
        "--freeze-vision",
        saved_as=("--freeze-vision", "full_but_for_vision"),
    )
    use_4bit: bool = _quantising(False, "Keep the language model's frozen weights in 4 bits (QLoRA)", "--use-4bit")
    use_8bit: bool = _quantising(False, "Keep the language model's frozen weights in int8", "--use-8bit")
    quant_type: Literal["nf4", "fp4"] = _quantising("nf4", "The data type of 4-bit weights")
    nested_quant: bool = _quantising(False, "With --use-4bit, quantise the scales too")
    use_liger: bool = setting(False, "Use Liger's Triton kernels, which need a GPU", NOTHING, "--use-liger")
    device_map: Literal["auto"] | None = setting(
        None, "Set this to auto to split one model over all GPUs, in one process", NOTHING
    )

    @property
    def quantisation_flag(self) -> str | None:
        """Return the flag that quantises the model, for messages. It is None if the model is not quantised."""
        if self.use_4bit:
            return "--use-4bit"
        return "--use-8bit" if self.use_8bit else None

    @property
    def quantisation(self) -> str:
        """Return the kind of quantisation in words, such as "nf4, nested", "int8" or "none"."""
        if self.use_4bit:
            return f"{self.quant_type}, nested" if self.nested_quant else self.quant_type
        return "int8" if self.use_8bit else "none"

    @property
    def full_but_for_vision(self) -> bool:
        """Return whether all weights are trained except those of the vision tower and the connector."""
        return self.full and self.freeze_vision

    @property
    def trains_connector(self) -> bool:
        """Return whether a flag asks for the connector's own weights to be trained."""
        return self.train_connector or self.train_vision_layers is not None

    def conflicts(self) -> Iterator[str]:
        if self.use_4bit and self.use_8bit:
            yield "--use-4bit and --use-8bit both quantise the model. Keep one."
        if self.full and self.quantisation_flag:
            yield f"--full trains the weights that {self.quantisation_flag} freezes. Keep one."
        if self.freeze_vision and self.train_vision:
            yield "--freeze-vision and --train-vision contradict each other. Keep one."
        if self.train_vision_layers is not None and self.train_vision:
            yield "--train-vision adapts the whole vision tower, and --train-vision-layers a part of it. Keep one."
        if self.train_vision_layers is not None and self.full and not self.freeze_vision:
            yield "--full trains the whole vision tower. To train only --train-vision-layers, add --freeze-vision."


@dataclass(kw_only=True, slots=True)
class LoraSettings(OpenSection):
    """Contains the settings of the LoRA adapter. Any other argument of `peft.LoraConfig` can be set beside these."""

    extra_affects = RESUME | PREDICTIONS
    rank: int = setting(16, "The rank of the LoRA matrices", RESUME | PREDICTIONS, minimum=1)
    alpha: float = setting(
        32, "LoRA's alpha; the adapter's output is scaled by alpha / rank", RESUME | PREDICTIONS, above=0
    )
    dropout: float = setting(0.0, "The dropout probability on the adapter's input", RESUME, minimum=0, below=1)
    targets: list[str] | None = setting(
        None, "The layers that get an adapter, as glob patterns of their names; by default all", RESUME | PREDICTIONS
    )
    modules: list[str] | str | None = setting(
        None, "PEFT's target_modules, in place of lora.targets; --init-from takes them from a bare adapter", RESUME
    )

    def upstream(self) -> Callable[..., Any]:
        import_bitsandbytes()
        from peft import LoraConfig

        return LoraConfig

    def extra_annotations(self) -> dict[str, Any]:
        return OpenSection.extra_annotations(self) | {"init_lora_weights": bool | str}  # `conflicts` checks the name

    def reserved(self) -> dict[str, str]:
        return {
            "r": "lora.rank",
            "lora_alpha": "lora.alpha",
            "lora_dropout": "lora.dropout",
            "target_modules": "lora.targets",
            "revision": "model.revision",
        }

    def conflicts(self) -> Iterator[str]:
        if self.modules and self.targets:
            yield "lora.modules and lora.targets both choose the adapter's layers. Keep one."
        for name in _UNSUPPORTED_LORA:
            if self.extra.get(name):
                yield f"lora.{name} needs PEFT's own forward pass or an extra loss, which this trainer lacks. Drop it."
        init = self.extra.get("init_lora_weights")
        if init in _LORA_INITS_FROM_DATA:
            yield f"lora.init_lora_weights={init} needs a preparation step that this trainer lacks. Choose another."
        elif str(init).startswith("pissa_niter"):
            yield f"lora.init_lora_weights={init} is random, so loading would not repeat it. Use pissa."
        elif isinstance(init, str) and init not in _LORA_INITS:
            yield f"lora.init_lora_weights must be true, false or one of {', '.join(_LORA_INITS)}, not {init!r}."
