"""Finds a model's weight files, and reads single weights from them under the names that the model gives them."""

import copy
import json
from collections import defaultdict
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from vlm_finetune.models.spec import ModelSpec, known_fix
from vlm_finetune.utils.errors import UserError, first_line

_WEIGHT_FILES = [name + index for name in ("model.safetensors", "pytorch_model.bin") for index in ("", ".index.json")]


class WeightReader:
    """Reads a model's weights one at a time, with transformers' own rules for renaming and converting them.

    `outline` is the base model on the meta device. Converters look up shapes in it, so it must never get an adapter.
    """

    def __init__(self, spec: ModelSpec, outline: PreTrainedModel) -> None:
        self._outline = outline
        self._file_of = {key: path for path in weight_files(spec) for key in _keys_in(path)}
        rules, names = get_model_conversion_mapping(outline), outline.state_dict()
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._converter_of = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        self._sources: dict[str, list[tuple[str, str | None]]] = defaultdict(list)
        """For each weight's name, the stored keys that it is made of, each with the pattern of its converter."""
        for key in sorted(self._file_of, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, outline.base_model_prefix, names)
            if name not in names and key in names:
                name, pattern = key, None
            self._sources[name].append((key, pattern))
        self._first_output = {name: name for name in self._sources if name in names}
        """A converter that splits a tensor is listed under its first output. This leads there from each output."""
        for name in list(self._first_output):
            if self._sources[name][0][1] is not None:
                self._first_output |= dict.fromkeys(self._converted(name, "meta"), name)

    def __contains__(self, name: str) -> bool:
        return name in self._first_output

    def read(self, name: str) -> Tensor:
        """Return a weight in the dtype in which it is stored.

        Unless it needs converting, the tensor maps its file. Only the rows that are used are then read, and they
        leave the process's memory together with the tensor.
        """
        first = self._first_output[name]
        key, pattern = self._sources[first][0]
        return self._stored(key) if pattern is None else self._converted(first, "cpu")[name]

    def _converted(self, name: str, device: str) -> dict[str, Tensor]:
        """Run the converter whose first output is `name`, such as one that stacks a layer's experts."""
        sources = self._sources[name]
        converter = copy.deepcopy(self._converter_of[sources[0][1]])
        for key, pattern in sources:
            converter.add_tensor(name, key, pattern, self._stored(key).to(device))
        outputs = converter.convert(name, model=self._outline, config=self._outline.config)
        return {output: value[0] if isinstance(value, list) else value for output, value in outputs.items()}

    def _stored(self, key: str) -> Tensor:
        path = self._file_of[key]
        if _is_pickled(path):
            return _pickled_tensors(path)[key]
        with safe_open(path, "pt") as file:
            return file.get_tensor(key)


def _keys_in(path: Path) -> list[str]:
    if _is_pickled(path):
        return list(_pickled_tensors(path))
    with safe_open(path, "pt") as file:
        return list(file.keys())


def _is_pickled(path: Path) -> bool:
    return path.suffix == ".bin"


def _pickled_tensors(path: Path) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = torch.load(path, "cpu", weights_only=True, mmap=True)
    return tensors


def weight_files(spec: ModelSpec) -> list[Path]:
    """Return the local paths of the model's weight files, and download them if necessary."""
    try:
        files = _fetch_weights(spec)
    except Exception as error:  # the client's network errors share no base class with its HTTP errors
        advice = "Download or save it again." if spec.commit is None else "Check the connection, and try again."
        raise UserError(
            f"Cannot get the weights of {spec.name}: {first_line(error)}\n{known_fix(error, spec.name) or advice}"
        ) from error
    if not files:
        raise UserError(f"Cannot find the weights of {spec.name}: there is no {_WEIGHT_FILES[0]}.")
    return files


def _fetch_weights(spec: ModelSpec) -> list[Path]:
    """Download the weight files if necessary, and return their paths. The list is empty if the model has none."""

    def fetch(name: str) -> Path:
        if spec.commit is None:
            Path(spec.name, name).stat()  # raises if the file is missing
            return Path(spec.name, name)
        return Path(hf_hub_download(spec.name, name, revision=spec.commit))

    unreachable = None
    for name in _WEIGHT_FILES:
        try:
            path = fetch(name)
        except LocalEntryNotFoundError as error:  # without the Hub, the cache may still have one of the others
            unreachable = error
        except (RemoteEntryNotFoundError, FileNotFoundError):
            continue
        else:
            if not name.endswith(".index.json"):
                return [path]
            shards = set(json.loads(path.read_bytes())["weight_map"].values())
            return [fetch(shard) for shard in sorted(shards)]
    if unreachable:
        raise unreachable
    return []
