"""A model that is read weight by weight is the model that transformers loads, and FSDP2 reads only its own rows."""

import json

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.support.families import BUILDERS
from tests.support.runs import make_settings
from vlm_finetune.data.encoding.encoder import RowEncoder
from vlm_finetune.engine.setup import NetworkBuilder
from vlm_finetune.models.anatomy import language_layers
from vlm_finetune.models.loading import CPU, load_base_model
from vlm_finetune.models.shards import local_part
from vlm_finetune.models.spec import load_spec
from vlm_finetune.models.unread import UnreadWeights, load_unread
from vlm_finetune.training.distributed import fsdp


def tensors(model):
    return dict(model.named_parameters()) | dict(model.named_buffers())


def assert_equal(found, expected):
    assert list(found) == list(expected)
    for name, value in expected.items():
        assert found[name].dtype == value.dtype and found[name].requires_grad == value.requires_grad, name
        assert torch.equal(*(local_part(each).data.flatten().view(torch.uint8) for each in (found[name], value))), name


def assert_loads_as_stock(folder, dtype):
    settings = make_settings(folder, "unused").model
    spec = load_spec(settings)
    model, unread = load_unread(spec, settings, dtype)
    assert all(weight.untyped_storage().nbytes() <= 4 for weight in model.parameters() if weight.ndim > 1)
    unread.read(model.parameters())
    assert_equal(tensors(model), tensors(load_base_model(spec, settings, dtype)))
    return model


@pytest.mark.parametrize("name", BUILDERS)
def test_every_family_has_the_weights_buffers_and_ties_of_stock_loading(model_of, name):
    assert_loads_as_stock(model_of(name), torch.float16 if name == "t5" else torch.bfloat16)


@pytest.mark.parametrize(("is_pickled", "is_equal"), [(False, True), (False, False), (True, True)])
def test_a_head_that_is_stored_twice_is_tied_only_if_it_is_equal(tmp_path, is_pickled, is_equal):
    folder = BUILDERS["llama"](tmp_path)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    weights = load_file(folder / "model.safetensors")
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    weights["lm_head.weight"][-1, -1] += not is_equal
    (folder / "model.safetensors").unlink()
    torch.save(weights, folder / "pytorch_model.bin") if is_pickled else save_file(
        weights, folder / "model.safetensors"
    )
    model = assert_loads_as_stock(folder, torch.float32)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == is_equal


@pytest.fixture(params=[0, 2])
def mesh(request):
    """The first or the last of three ranks, whose shards are of unequal size. Sharding sends nothing."""
    dist.init_process_group("fake", rank=request.param, world_size=3, store=FakeStore())
    yield init_device_mesh("cpu", (3,))
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("qwen2_5_vl", {}),
        ("qwen2_5_vl", {"model__use_4bit": True, "model__nested_quant": True}),
        ("qwen3_vl_moe", {"model__full": True}),
        ("mllama", {"model__use_4bit": True, "model__train_vision_layers": 1}),
        ("gemma3", {"model__full": True, "model__freeze_vision": True}),
    ],
)
def test_a_rank_gets_the_shards_of_the_whole_model_and_never_has_two_whole_layers(
    model_of, mesh, monkeypatch, name, values
):
    settings = make_settings(model_of(name), "unused", **values)
    builder = NetworkBuilder(RowEncoder(load_spec(settings.model)), settings, torch.bfloat16, CPU)
    expected = fsdp.shard(builder.whole(), UnreadWeights(), mesh, CPU)
    network, unread = builder.unread()
    layers, fully_shard = language_layers(network.base), fsdp.fully_shard

    def watched(module, **options):
        for later in layers[layers.index(module) + 1 :] if module in layers else ():
            assert any(weight in unread for weight in later.parameters())
        fully_shard(module, **options)

    monkeypatch.setattr(fsdp, "fully_shard", watched)
    assert not builder.needs_all_weights
    assert_equal(tensors(fsdp.shard(network, unread, mesh, CPU)), tensors(expected))


@pytest.mark.parametrize("options", [{"use_dora": True}, {"init_lora_weights": "pissa"}, {"init_lora_weights": "mica"}])
def test_an_adapter_that_starts_from_the_base_weights_gets_all_of_them(tiny_model, options):
    settings = make_settings(tiny_model, "unused", lora__extra=options)
    assert NetworkBuilder(RowEncoder(load_spec(settings.model)), settings, torch.float32, CPU).needs_all_weights
