"""Loads all that describes a model except its weights: its config, its processor and its family."""

import copy
import errno
import json
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any, Literal

import transformers
from huggingface_hub.errors import GatedRepoError, HFValidationError
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig, AutoProcessor, AutoTokenizer, GenerationConfig, PreTrainedConfig
from transformers.utils import cached_file

from vlm_finetune.config.init_from import InitSource
from vlm_finetune.config.model import FAMILY_TABLE, USUAL_IMAGE_TOKENS, ModelSettings
from vlm_finetune.models.families import Family, family_of, is_specific, users_family
from vlm_finetune.models.image_fitting import CONFIG_KEYS, fitting_of
from vlm_finetune.models.image_processing import set_up_images
from vlm_finetune.utils.errors import UserError, first_line
from vlm_finetune.utils.files import fingerprint
from vlm_finetune.utils.user_code import code_identity, pack, unpack

Kind = Literal["vision", "causal", "seq2seq"]

AUTO_CLASSES: dict[Kind, str] = {
    "vision": "AutoModelForImageTextToText",
    "causal": "AutoModelForCausalLM",
    "seq2seq": "AutoModelForSeq2SeqLM",
}

# For a causal model that has no template. It is saved with the result, so that what is served is what was trained.
_PLAIN_TEMPLATE = (
    "{% for turn in messages %}{{ turn.role | capitalize }}: {{ turn.content }}"
    "{{ (eos_token if turn.role == 'assistant' else '') + '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)


@dataclass(frozen=True)
class ModelSpec:
    """Describes a model without its weights. `load_spec` makes one."""

    name: str
    kind: Kind
    config: PreTrainedConfig
    processor: Any
    """The model's processor. For a text model, this is the tokenizer."""
    family: Family
    commit: str | None = None
    """The Hub commit that the revision pointed to when the config was read. None for a local folder."""
    template_date: str | None = None
    """The ISO date that a chat template gets as today's. None for a template that writes no date."""
    declared_end_ids: tuple[int, ...] = ()
    """The tokens at which the model's own generation config ends an answer."""
    appends_eos: bool = False
    """Whether each answer ends with the EOS token even where the chat template puts a declared end token after it."""
    family_identity: str | None = None
    """The name and the digest of the code of `model.family`. None where the family comes from the built-in table."""
    image_budget: int = USUAL_IMAGE_TOKENS
    """The most tokens of one image: `--max-image-tokens`, or else the family's default."""
    box_convention: str = "plain"
    """The format of boxes: `--box-convention`, or else the family's."""
    family_table: int = FAMILY_TABLE
    published_images: Any = None
    """The image processor as it was loaded, without the run's budget."""

    def __getstate__(self) -> dict[str, Any]:
        """Prepare the spec for a worker process. Pickle alone cannot send a class from the user's own file."""
        return vars(self) | ({"family": pack(self.family)} if self.family_identity else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self.family_identity:
            vars(self)["family"] = unpack(state["family"])

    @property
    def reads_images(self) -> bool:
        return self.kind == "vision"

    @property
    def has_builtin_family(self) -> bool:
        """Return whether a built-in family was written for this kind of model, or the user's family derives from one.

        Other models get extra checks, which a user's direct subclass of `Family` does not switch off.
        """
        return is_specific(self.family)

    @property
    def is_seq2seq(self) -> bool:
        return self.kind == "seq2seq"

    @property
    def auto_class(self) -> Any:
        """Return the `AutoModelFor...` class of transformers that loads this model."""
        return getattr(transformers, AUTO_CLASSES[self.kind])

    @property
    def processor_class(self) -> Any:
        return AutoProcessor if self.reads_images else AutoTokenizer

    @property
    def tokenizer(self) -> Any:
        return getattr(self.processor, "tokenizer", self.processor)

    @property
    def context_length(self) -> int | None:
        """Return the most tokens that the model takes in one row, if its config says so."""
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    @property
    def width(self) -> int:
        """Return the hidden size of the language model."""
        return int(self.config.get_text_config(decoder=True).hidden_size)

    @property
    def vocabulary_size(self) -> int:
        return getattr(self.config.get_text_config(decoder=True), "vocab_size", None) or len(self.tokenizer)

    @property
    def image_token_id(self) -> int | None:
        """Return the token whose embedding image features replace."""
        return getattr(self.config, "image_token_id", None)

    def image_fingerprint(self) -> str:
        """Return a digest of how the processor turns an image into pixels. The feature store's key includes it.

        The `ImageFitting` is left out. It shows in the digests of the images that it changes, so the rest are shared.
        """
        settings = self.processor.to_dict() if self.reads_images else {}
        for key in CONFIG_KEYS:
            settings.get("image_processor", {}).pop(key, None)
        users_code = [self.family_identity] if self.family_identity else []
        return fingerprint(settings, transformers.__version__, *users_code)

    def token_fingerprint(self) -> str:
        """Return a digest of all that decides a row's tokens. The row index's key includes it."""
        tokenizer, template = self.tokenizer, [self.processor.chat_template, self.template_date]
        ends = [self.declared_end_ids, self.appends_eos]
        tokens = [tokenizer.get_vocab(), tokenizer.special_tokens_map]
        if tokenizer.is_fast:
            rules = json.loads(tokenizer.backend_tokenizer.to_str())  # merges, normalizer and post-processor
            tokens.append(rules | {"padding": None, "truncation": None})  # these two are left over from the last call
        images = [self.image_fingerprint(), fitting_of(self.processor)]
        formats = [type(self.family).__name__, type(self.family.video).__name__, self.box_convention, self.family_table]
        return fingerprint(images, template, ends, formats, tokens)


def load_spec(settings: ModelSettings) -> ModelSpec:
    """Load the model's config and processor, pick its family, and set its image budget and chat template."""
    name = _locate(settings.name)
    with loading_errors(settings.name):
        commit = _resolve_commit(name, settings.revision)
        settings = at_commit(settings, commit)
        config = AutoConfig.from_pretrained(name, **hub_options(settings))
        kind = _kind(config, settings.name)
        loader = AutoProcessor if kind == "vision" else AutoTokenizer
        processor = loader.from_pretrained(name, **hub_options(settings))
        end_ids = _declared_end_ids(name, config, settings)
    if settings.family is None:
        family, identity = family_of(config.model_type, kind == "seq2seq", settings.family_table), None
    else:
        family, identity = users_family(settings.family), code_identity(settings.family)
    spec = ModelSpec(name, kind, config, processor, family, commit, None, end_ids, settings.always_append_eos, identity)
    if spec.reads_images:
        if not hasattr(processor, "image_processor"):
            raise UserError(f"The model {settings.name} has no image processor. Save its processor beside it.")
        spec = replace(spec, published_images=copy.deepcopy(processor.image_processor))
        set_up_images(processor, family, settings)
    if settings.box_convention == "qwen2.5" and family.box_frame(processor, 512, 512) is None:
        raise UserError("--box-convention qwen2.5 counts the pixels of Qwen2.5-VL's resized image. Choose another.")
    _set_chat_template(spec, settings)
    if spec.tokenizer.pad_token is None or spec.tokenizer.pad_token_id >= spec.vocabulary_size:
        spec.tokenizer.pad_token = spec.tokenizer.eos_token  # a new token would have no embedding
    return replace(
        spec,
        template_date=_template_date(processor.chat_template, settings.template_date),
        image_budget=settings.max_image_tokens or family.default_budget,
        box_convention=settings.box_convention or family.box_convention,
        family_table=settings.family_table,
    )


def _set_chat_template(spec: ModelSpec, settings: ModelSettings) -> None:
    """Give the processor its chat template.

    The order of preference is `--chat-template`, the template of `--init-from`, the model's own, and a default.
    """
    processor = spec.processor
    if spec.reads_images:
        processor.chat_template = processor.chat_template or spec.family.chat_template
    if settings.init_from:
        processor.chat_template = InitSource.find(settings.init_from).chat_template or processor.chat_template
    if settings.chat_template:
        processor.chat_template = _read_template(settings.chat_template)
    if spec.kind == "causal" and not processor.chat_template:
        adds_bos = processor("a")["input_ids"][0] == processor.bos_token_id
        processor.chat_template = ("{{ bos_token }}" if adds_bos else "") + _PLAIN_TEMPLATE


def _declared_end_ids(name: str, config: PreTrainedConfig, settings: ModelSettings) -> tuple[int, ...]:
    """Read the end tokens where `generate` finds them: in generation_config.json, or else in the model's config."""
    try:
        generation = GenerationConfig.from_pretrained(name, revision=settings.revision)
    except OSError:
        generation = GenerationConfig.from_model_config(config)
    declared = generation.eos_token_id
    return (declared,) if isinstance(declared, int) else tuple(declared or ())


def _template_date(template: Any, chosen: str | None) -> str | None:
    """Fix the date that a template writes, so that a row has the same tokens on every day of a run and afterwards."""
    if "strftime_now" not in str(template):
        return None
    try:
        return (date.fromisoformat(chosen) if chosen else date.today()).isoformat()
    except ValueError as error:
        raise UserError(f"model.template_date must be a date such as 2026-03-31, not {chosen!r}.") from error


def _read_template(name: str) -> str:
    """Return the text of the `--chat-template` file. Raise `UserError` if it is not a Jinja template."""
    try:
        template = Path(name).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UserError(f"Cannot read --chat-template {name}: {first_line(error)}. It takes a Jinja file.") from error
    if "messages" not in template or name.lower().endswith(".json"):
        raise UserError(f"--chat-template {name} must contain nothing but a Jinja template over `messages`.")
    return template


def at_commit(settings: ModelSettings, commit: str | None) -> ModelSettings:
    """Return a copy of the settings whose revision is this commit. With None, the revision stays as it is."""
    return replace(settings, revision=commit or settings.revision)


def hub_options(settings: ModelSettings) -> dict[str, Any]:
    """Return the keyword arguments that every `from_pretrained` call for this model needs."""
    return {"revision": settings.revision, "trust_remote_code": settings.trust_remote_code}


@contextmanager
def loading_errors(name: str) -> Iterator[None]:
    """Turn a failure to download or load the model `name` into a `UserError` that says how to fix it."""
    try:
        yield
    except SafetensorError as error:
        damaged = next(filter(_is_damaged, sorted(Path(name).glob("*.safetensors"))), f"A weight file of {name}")
        raise UserError(
            f"{damaged} is damaged or incomplete: {first_line(error)}\nDownload or save it again."
        ) from error
    except (OSError, ValueError, ImportError, HFValidationError) as error:
        advice = known_fix(error, name) or (
            "--model takes a folder or a Hub id; for a private or gated model, run `hf auth login` first."
        )
        raise UserError(f"Cannot load the model {name}: {first_line(error)}\n{advice}") from error


def _is_damaged(weights: Path) -> bool:
    """Return whether safetensors refuses to open this file."""
    with suppress(SafetensorError), safe_open(weights, "pt"):
        return False
    return True


def known_fix(error: BaseException, name: str) -> str | None:
    """Return advice for this failure to download or load the model `name`, or None if its cause is not recognised."""
    if "trust_remote_code" in str(error):
        return "If you trust it, pass --set model.trust_remote_code=true."
    if isinstance(error, GatedRepoError) or isinstance(error.__cause__, GatedRepoError):
        return f"Accept its licence at https://huggingface.co/{name}, and run `hf auth login` with that account."
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
        return "Free some space, or set HF_HOME to a folder on a larger disk."
    return None


def _resolve_commit(name: str, revision: str | None) -> str | None:
    """Return the Hub commit that `revision` points to, or None for a local folder.

    The Hub's cache keeps each file in a folder that is named after its commit.
    """
    config = None if Path(name).is_dir() else cached_file(name, "config.json", revision=revision)
    return Path(config).parent.name if config else None


def _locate(name: str) -> str:
    """Return a Hub id unchanged, and a folder as an absolute path, so that an adapter finds its base anywhere."""
    path = Path(name).expanduser()
    if path.is_dir():
        if not (path / "config.json").is_file():
            _refuse_tuned(path, name)
            raise UserError(f"The model folder {name} has no config.json. Pass a folder that save_pretrained wrote.")
        return str(path.resolve())
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise UserError(f"The model folder {name} does not exist. --model takes a folder or a Hub id.")
    return name


def _refuse_tuned(path: Path, name: str) -> None:
    """Raise a `UserError` that points to `--init-from`, if `path` is an adapter, a run, or a part of a run."""
    run = next((folder for folder in (path, *path.resolve().parents[:2]) if (folder / "recipe.json").is_file()), None)
    is_adapter = (path / "adapter_config.json").is_file()
    if run and (is_adapter or run == path or "checkpoints" in path.resolve().parts[-2:]):
        if is_adapter:
            what = "an adapter"
        elif run == path:
            what = "a run, with its adapter or weights inside"
        else:
            what = "part of a run"
        raise UserError(
            f"{name} is {what}, and --model takes a whole model. To train on from it, pass "
            f"--init-from {shlex.quote(str(run))}. For a new adapter on top of it, run "
            f"`python -m vlm_finetune export {shlex.quote(str(run))} --output merged`, and pass --model merged."
        )
    if is_adapter:
        raise UserError(
            f"{name} is an adapter, and --model takes a whole model. To train on from it, pass "
            f"--init-from {shlex.quote(name)}. For a new adapter on top of it, pass what `export` writes for it."
        )


def _kind(config: PreTrainedConfig, name: str) -> Kind:
    """Return whether this is a vision, a causal or a seq2seq model. Raise `UserError` for any other model."""
    remote = getattr(config, "auto_map", None) or {}
    # `get` finds some architectures that `in` misses.
    known = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
    if known or AUTO_CLASSES["vision"] in remote:
        if config.is_encoder_decoder:
            raise UserError(
                f"The model {name} is a {config.model_type}, which reads images with an encoder and a decoder. "
                "Only text models of that kind can be tuned. Choose another --model."
            )
        if known and not issubclass(known, transformers.GenerationMixin):  # such as diffusion, or a robot's actions
            raise UserError(
                f"The model {name} is a {config.model_type}, which does not write text token by token. "
                "Choose another --model."
            )
        return "vision"
    # Seq2seq is tested before causal, since the decoder of BART and its like also loads as a causal model.
    listed = type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING or AUTO_CLASSES["seq2seq"] in remote
    if listed and config.is_encoder_decoder:
        return "seq2seq"
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or AUTO_CLASSES["causal"] in remote:
        return "causal"
    raise UserError(f"The model {name} is a {config.model_type}, which does not generate text. Choose another --model.")
