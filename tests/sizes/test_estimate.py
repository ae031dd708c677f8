"""`check` counts the weights that FSDP2 really places, for models of published sizes on the meta device."""

from functools import cache

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.support.published_shapes import checked, save_outline, write_rows
from tests.support.runs import make_settings, run_here
from vlm_finetune.commands.check import room
from vlm_finetune.data.encoding.encoder import RowEncoder
from vlm_finetune.engine.network import Network
from vlm_finetune.models.anatomy import language_layers
from vlm_finetune.models.loading import CPU, outline_model
from vlm_finetune.models.shards import local_part
from vlm_finetune.models.spec import load_spec
from vlm_finetune.models.unread import UnreadWeights
from vlm_finetune.training.distributed.fsdp import shard

BILLIONS = {
    **{"Qwen2.5-VL-7B": 8.29, "Qwen2.5-VL-32B": 33.45, "Qwen2.5-VL-72B": 73.41, "Qwen3-VL-30B-A3B": 31.07},
    **{"Llama-3.2-11B-Vision": 10.67, "Llama-3.2-90B-Vision": 88.59},
}
SHARDED = ["--strategy", "fsdp2", "--devices", 8]


@pytest.fixture(scope="module")
def outline_of(tmp_path_factory):
    return cache(lambda name: save_outline(name, tmp_path_factory.mktemp("outline")))


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("rows"))


@pytest.fixture
def mesh():
    dist.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
    yield init_device_mesh("cpu", (8,))
    dist.destroy_process_group()


@pytest.mark.parametrize("name", BILLIONS)
def test_the_weights_are_those_that_sharding_places_and_a_pass_gathers(outline_of, rows, name, request):
    estimate = checked(outline_of(name), rows, *SHARDED, "--gpu-memory", 1000)["least_memory_bytes"]["weights"]
    settings = make_settings(outline_of(name), rows)
    spec = load_spec(settings.model)
    model = outline_model(spec, settings)
    frozen = [weight for weight in model.parameters() if not weight.requires_grad]
    assert sum(map(torch.numel, frozen)) / 1e9 == pytest.approx(BILLIONS[name], abs=0.02)
    for weight in frozen:
        weight.data = weight.data.bfloat16()
    network = Network(model, RowEncoder(spec), torch.bfloat16)
    shard(network, UnreadWeights(), request.getfixturevalue("mesh"), CPU)

    def gathered(module):
        return sum(weight.numel() * weight.itemsize for weight in module.parameters() if isinstance(weight, DTensor))

    layers = list(map(gathered, language_layers(network.base)))
    placed = sum(local_part(weight).nbytes for weight in network.parameters())
    assert estimate == pytest.approx(placed + gathered(network) - sum(layers) + 2 * max(layers), rel=0.01)


def test_a_run_checkpoints_only_where_it_must_and_is_told_when_ddp_would_do(outline_of, rows, capsys):
    model = outline_of("Qwen2.5-VL-7B")
    counts = [checked(model, rows, "--gpu-memory", size)["gpu_fit"]["checkpointed_layers"] for size in (25, 80)]
    assert 0 < counts[0] < 28 and counts[1] == 0
    fit = checked(model, rows, "--gpu-memory", 25, "--no-gradient-checkpointing")["gpu_fit"]
    assert fit["options"][0]["flags"] == ["--gradient-checkpointing"]
    for size, is_told in ((80, True), (16, False)):
        assert run_here("check", "--model", model, "--dataset", rows, *SHARDED, "--gpu-memory", size) == 0
        assert ("--strategy ddp is faster" in " ".join(capsys.readouterr().out.split())) == is_told


@pytest.mark.parametrize(
    ("memory", "disk", "message"), [(80e9, 1e13, "optimizer state need"), (1e12, 90e9, "pass --disable-ckpt")]
)
def test_training_that_cannot_fit_is_refused_before_the_weights_are_fetched(
    outline_of, rows, tmp_path, monkeypatch, capsys, memory, disk, message
):
    monkeypatch.setattr(room, "total_bytes", lambda _: memory)
    monkeypatch.setattr(room, "free_disk_bytes", lambda _: disk)
    flags = ["--model", outline_of("Qwen2.5-VL-7B"), "--dataset", rows, "--full", "--output-dir", tmp_path / "run"]
    assert run_here(*flags) == 2
    assert message in capsys.readouterr().err
