"""A verdict is remembered for as long as nothing changes that it depends on, and gives the run of a fresh one."""

import json
import shutil
from dataclasses import replace

import pytest
import torch

from tests.support.generating import encoder_of
from tests.support.ranks import torchrun_variables, train_on_ranks
from tests.support.runs import assert_same_run, make_settings, run_here, train_flags
from vlm_finetune.engine import setup
from vlm_finetune.engine.fast_path import DECODING
from vlm_finetune.engine.self_check import conditions
from vlm_finetune.engine.self_check.probe import Errors, Probe
from vlm_finetune.engine.setup import load_network, speed_up
from vlm_finetune.models.families.idefics import Idefics
from vlm_finetune.utils.files import fingerprint


@pytest.fixture
def settings(tiny_model, tmp_path):
    return make_settings(tiny_model, "unused", fast__cache_dir=str(tmp_path))


@pytest.fixture
def network(tiny_model, settings):
    return load_network(encoder_of(tiny_model), settings, torch.float32, torch.device("cpu"))


def path_of(network, settings, purpose="scoring", **options):
    speed_up(network, settings, purpose, **options)
    return network.path


def was_remembered(run):
    return json.loads((run / "summary.json").read_text())["comparison_remembered"]


def test_same_run_bit_for_bit(tiny_model, dataset, tmp_path, capsys):
    states = []
    for name in ("fresh", "again"):
        shutil.rmtree(tmp_path / "features", ignore_errors=True)
        more = "--max-steps", 2, "--cache-dir", tmp_path, "--set", "lora.dropout=0.3"
        assert run_here(*train_flags(tiny_model, dataset, tmp_path / name, *more)) == 0
        assert was_remembered(tmp_path / name) == ("earlier run" in capsys.readouterr().out) == (name == "again")
        states.append(torch.get_rng_state())
    assert_same_run(tmp_path / "again", tmp_path / "fresh", tolerance=0, zero=0)
    assert torch.equal(*states)


def test_decoding_is_compared_where_a_run_may_answer(tiny_model, dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(Probe, "decoding_errors", lambda *_: Errors(1.0))
    for name, more, dropped in (("alone", [], []), ("validated", ["--eval-dataset", dataset], [DECODING])):
        flags = train_flags(tiny_model, dataset, tmp_path / name, "--max-steps", 1, "--cache-dir", tmp_path, *more)
        assert run_here(*flags) == 0
        assert list(json.loads((tmp_path / name / "summary.json").read_text())["shortcuts_off"]) == dropped


def test_comparison_leaves_the_random_state_alone(network, settings):
    network.base.get_decoder().norm.register_forward_hook(lambda _, __, states: states + 0 * torch.rand(()))
    before = torch.get_rng_state()
    assert not path_of(network, settings).is_remembered
    assert torch.equal(torch.get_rng_state(), before)


def test_part_that_was_switched_off_stays_off_with_its_reason(network, settings, monkeypatch):
    monkeypatch.setattr(Idefics, "finish_logits", lambda _, __, logits: 1.01 * logits)
    fresh, again = path_of(network, settings), path_of(network, settings)
    assert (list(fresh.off), fresh.is_remembered, again.is_remembered) == (["sparse_logits"], False, True)
    assert again == fresh
    monkeypatch.undo()
    assert not path_of(network, settings, afresh=True).off


def test_failure_is_not_remembered(network, settings, monkeypatch):
    def short_of_memory(*_):
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory")

    monkeypatch.setattr(Idefics, "positions", short_of_memory)
    assert "packing" in path_of(network, settings).off
    monkeypatch.undo()
    assert not path_of(network, settings).off


def test_damaged_entry_is_a_miss_and_is_mended(network, settings, tmp_path):
    expected = path_of(network, settings)
    (entry,) = (tmp_path / "verdicts").iterdir()
    whole = entry.read_bytes()
    for damaged in (b"", whole[:-3], whole.replace(b"fused_lora", b"other"), b"\xff" * len(whole)):
        entry.write_bytes(damaged)
        assert not path_of(network, settings).is_remembered
        assert (network.path, entry.read_bytes()) == (expected, whole)


def test_verdict_without_measured_errors_is_not_trusted(network, settings, tmp_path):
    """Version 0.1.0 wrote such verdicts, also where it had nothing to compare with."""
    expected = path_of(network, settings)
    (entry,) = (tmp_path / "verdicts").iterdir()
    verdict = json.dumps([expected.off, expected.shortcuts, expected.dropped])
    entry.write_text(f"{fingerprint(entry.name, verdict)}\n{verdict}")
    assert not path_of(network, settings).is_remembered
    again = path_of(network, settings)
    assert (again.is_remembered, again.errors) == (True, expected.errors)


def test_each_change_is_a_miss(network, settings, monkeypatch, tmp_path):
    monkeypatch.setattr(setup, "verified", lambda _, wanted, *__: wanted)  # only hits and misses count here
    base, spec = network.base, network.encoder.spec
    layer = base.get_decoder().layers[-1]

    def one_bit(tensor):
        tensor.data.view(-1).view(torch.int32)[-1] ^= 1

    def install():
        (tmp_path / "flash_attn-9.dist-info").mkdir()
        monkeypatch.syspath_prepend(tmp_path)
        conditions._software.cache_clear()  # noqa: SLF001

    def edit_source():
        (tmp_path / "edited.py").write_text("")
        monkeypatch.setattr(conditions.vlm_finetune, "__file__", str(tmp_path / "edited.py"))
        conditions._software.cache_clear()  # noqa: SLF001

    changes = [
        lambda: None,
        lambda: one_bit(layer.mlp.up_proj.base_layer.weight),
        lambda: one_bit(layer.mlp.up_proj.lora_A["default"].weight),
        lambda: one_bit(base.get_decoder().rotary_emb.inv_freq),
        lambda: layer.input_layernorm.requires_grad_(True),
        lambda: setattr(base.config.text_config, "rms_norm_eps", 0.5),
        lambda: setattr(network.model.peft_config["default"], "lora_alpha", 1),
        lambda: setattr(spec.processor.image_processor, "image_mean", [0.1] * 3),
        lambda: setattr(spec.processor, "chat_template", "one " + spec.processor.chat_template),
        lambda: setattr(network.encoder, "train_on", "all"),
        lambda: setattr(network, "dtype", torch.bfloat16),
        lambda: setattr(settings.model, "gradient_checkpointing", True),
        lambda: setattr(settings, "fast", replace(settings.fast, shortcuts=False)),
        lambda: monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": "another"}),
        lambda: monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "1"),
        install,
        edit_source,
    ]
    try:
        for number, change in enumerate(changes):
            change()
            assert [path_of(network, settings).is_remembered for _ in range(2)] == [False, True], number
    finally:
        conditions._software.cache_clear()  # noqa: SLF001
    assert not path_of(network, settings, "generation").is_remembered
    settings.optimizer.lr, settings.data.gbs = 0.5, 3
    assert path_of(network, settings).is_remembered


def test_sharded_ranks_with_caches_of_their_own_agree(tiny_model, dataset, tmp_path):
    def own_cache(rank, count):
        return torchrun_variables(rank, count) | {"XDG_CACHE_HOME": tmp_path / f"cache-{rank}"}

    def run(name):
        flags = train_flags(tiny_model, dataset, tmp_path / name, "--strategy", "fsdp2", "--max-steps", 2)
        train_on_ranks(2, *flags, launcher=own_cache)
        return was_remembered(tmp_path / name)

    assert (run("fresh"), run("again")) == (False, True)
    assert_same_run(tmp_path / "again", tmp_path / "fresh", tolerance=0, zero=0)
    shutil.rmtree(tmp_path / "cache-1")
    assert not run("one lacks it")
