"""Networks that answer, with an adapter that is not zero."""

from contextlib import contextmanager

import torch

from tests.support.runs import make_settings
from vlm_finetune.data.encoding.encoder import RowEncoder
from vlm_finetune.data.media.images import inspect_image
from vlm_finetune.data.row import Row, Turn
from vlm_finetune.engine.setup import load_network, speed_up
from vlm_finetune.models.spec import load_spec


def encoder_of(model):
    return RowEncoder(load_spec(make_settings(model, "unused").model))


def answering(model, **values):
    settings = make_settings(model, "unused", **values)
    torch.manual_seed(0)
    network = load_network(RowEncoder(load_spec(settings.model)), settings, torch.float32, torch.device("cpu"))
    for name, parameter in network.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.05)
    network.eval().requires_grad_(False)
    speed_up(network, settings, "generation")
    return network


def asking(*parts, answer=None):
    """Each part is text, or the path of an image."""
    shown = [part if isinstance(part, str) else inspect_image(part) for part in parts]
    return Row(repr(parts), (Turn.of("user", *shown), *([Turn.of("assistant", answer)] if answer else [])))


@contextmanager
def passes_of(network):
    """A list that gets the number of tokens in each pass through the language model."""
    sizes, mlp = [], network.base.get_decoder().layers[0].mlp
    with mlp.register_forward_hook(lambda _, __, output: sizes.append(output[..., 0].numel())):
        yield sizes
