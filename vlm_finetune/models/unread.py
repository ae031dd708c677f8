"""Loads a model whose large weights stay in their files until they are needed. Such a model takes almost no memory.

FSDP2 reads each rank's shards in this way, and `export` reads one layer at a time.

An unread weight is a placeholder: one NaN on the CPU, expanded to the weight's shape. It is not on the meta device,
because PEFT would put a new adapter there too, and lose its starting values.
"""

import copy
import math
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import PreTrainedModel

from vlm_finetune.config.model import ModelSettings
from vlm_finetune.models.loading import CPU, META, load_base_model, outline_base
from vlm_finetune.models.spec import ModelSpec
from vlm_finetune.models.weight_files import WeightReader

_COMPARED_PARTS = 16


class UnreadWeights:
    """Keeps track of the parameters that are still placeholders, and reads them on request.

    All methods ignore other parameters. So `UnreadWeights()` does nothing, and suits a model that was loaded whole.
    """

    def __init__(self, reader: WeightReader | None = None, names: dict[nn.Parameter, str] | None = None) -> None:
        self._reader, self._names = reader, names or {}

    def __contains__(self, parameter: nn.Parameter) -> bool:
        return parameter in self._names

    def read(self, parameters: Iterable[nn.Parameter], device: torch.device = CPU) -> None:
        """Read these weights onto the device. A weight that is to be quantised is quantised there."""
        for parameter in filter(self.__contains__, parameters):
            parameter.data = self._take(parameter).to(device, parameter.dtype, copy=True).contiguous()
            if _is_for_quantising(parameter):
                parameter.to(device)  # this makes bitsandbytes quantise the weight in place

    def read_shards(self, parameters: Iterable[nn.Parameter], device: torch.device, rank: int, ranks: int) -> None:
        """Read only the rows that FSDP2 gives this rank. The other rows are undefined, so shard the weights next."""
        for parameter in filter(self.__contains__, parameters):
            if _is_for_quantising(parameter):  # each rank needs the scales of all rows
                self.read([parameter], device)
                continue
            count = math.ceil(len(parameter) / ranks)
            rows = slice(rank * count, (rank + 1) * count)
            parameter.data = torch.empty(parameter.shape, dtype=parameter.dtype, device=device)
            parameter.data[rows] = self._take(parameter)[rows]

    @contextmanager
    def borrowed(self, module: nn.Module) -> Iterator[None]:
        """Read the module's weights for the block, and make them placeholders again afterwards."""
        names = {parameter: self._names[parameter] for parameter in module.parameters() if parameter in self}
        placeholders = {parameter: parameter.data for parameter in names}  # new ones would fragment the heap
        self.read(names)
        try:
            yield
        finally:
            for parameter, placeholder in placeholders.items():
                parameter.data = placeholder
            self._names |= names

    def _take(self, parameter: nn.Parameter) -> Tensor:
        assert self._reader is not None
        return self._reader.read(self._names.pop(parameter))


def load_unread(
    spec: ModelSpec, settings: ModelSettings, dtype: torch.dtype, needed: Collection[str] = ()
) -> tuple[PreTrainedModel, UnreadWeights]:
    """Return the model of `load_base_model` with its matrices unread. Its buffers and vectors have their values.

    The modules whose names end with one of `needed` are read at once.
    """
    model = load_base_model(spec, settings, dtype, META)
    reader = WeightReader(spec, outline_base(spec, settings))
    _tie_equal_weights(model, reader)
    _fill_buffers(model, reader, spec, settings, dtype)
    placeholders: dict[nn.Parameter, nn.Parameter] = {}
    names: dict[nn.Parameter, str] = {}
    for name, old in list(model.named_parameters(remove_duplicate=False)):
        if old not in placeholders:
            # FSDP2 replaces a quantised parameter, so bitsandbytes must give its scales to the module too.
            owner = model.get_submodule(name.rpartition(".")[0])
            options = vars(old) | {"module": owner} if _is_for_quantising(old) else {}
            placeholders[old] = type(old)(_placeholder(old), requires_grad=old.requires_grad, **options)
        _assign(model, name, placeholders[old])
        if name in reader:
            names.setdefault(placeholders[old], name)
    assert len(names) == len(placeholders), "transformers has found every weight in the files"
    unread = UnreadWeights(reader, names)
    unread.read(parameter for parameter in model.parameters() if parameter.ndim < 2)
    for name, module in model.named_modules():
        if name.endswith(tuple(needed)):
            unread.read(module.parameters())
    return model, unread


def _placeholder(like: Tensor) -> Tensor:
    return torch.full((), math.nan if like.is_floating_point() else 0, dtype=like.dtype, device=CPU).expand(like.shape)


def _is_for_quantising(parameter: nn.Parameter) -> bool:
    return hasattr(parameter, "quant_state")


def _assign(model: nn.Module, name: str, value: Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, value)


def _tie_equal_weights(model: PreTrainedModel, reader: WeightReader) -> None:
    """Tie the weights that the config ties and the files store twice, if they are equal.

    transformers has this rule, but cannot apply it on the meta device.
    """
    for target, source in model.get_expanded_tied_weights_keys(all_submodels=True).items():
        if target in reader and source in reader:
            parts = ([_part(reader.read(name), part) for name in (target, source)] for part in range(_COMPARED_PARTS))
            if all(torch.equal(*pair) for pair in parts):
                _assign(model, target, model.get_parameter_or_buffer(source))


def _part(tensor: Tensor, number: int) -> Tensor:
    return tensor.tensor_split(_COMPARED_PARTS)[number]


def _fill_buffers(
    model: PreTrainedModel, reader: WeightReader, spec: ModelSpec, settings: ModelSettings, dtype: torch.dtype
) -> None:
    """Give the buffers their values: from the files, or else those of a new model, as for RoPE's frequencies."""
    with CPU, init_empty_weights(include_buffers=False):
        config = copy.deepcopy(model.config)
        new = spec.auto_class.from_config(config, dtype=dtype, trust_remote_code=settings.trust_remote_code)
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        _assign(model, name, reader.read(name).to(buffer.dtype, copy=True) if name in reader else new.get_buffer(name))
