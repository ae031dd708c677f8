"""Runs that train the end of the vision side from stored features, and the learning rates of that side."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file

import vlm_finetune as vf
from tests.modes.support import ADAPTER, MODEL, stopped_copy
from tests.support.runs import assert_same_run, column, make_settings, own_cache, run_here, train_flags
from tests.support.tiny import save_tiny_idefics
from vlm_finetune.config.migrations import upgrade_recipe
from vlm_finetune.engine.vision.encoder import feature_fingerprint
from vlm_finetune.models.loading import load_trainable_model, unwrap
from vlm_finetune.models.spec import load_spec
from vlm_finetune.models.vision_cut import find_cut
from vlm_finetune.training.optimization import logged_groups, make_optimizer, vision_rates

LAYERS = ("--train-vision-layers", 2)
RATE = ("--vision-lr", 0.002)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_idefics(tmp_path_factory.mktemp("deep"), tower_layers=4)


@pytest.fixture(scope="module")
def words(model, dataset):
    limits = ["--max-steps", 6, "--eval-dataset", dataset, "--save-every", 2, "--set", "checkpoint.keep=3"]
    steady = ["--set", "optimizer.eps=1e-4"]  # or Adam blows the rounding noise in a tiny gradient up to a whole step
    return lambda run, *more: train_flags(model, dataset, run, *limits, *steady, *more)


@pytest.fixture(scope="module")
def run(words, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision") / "run"
    with own_cache(tmp_path_factory):
        assert run_here(*words(folder, *LAYERS, *RATE, "--cache-dir", folder.parent / "cache")) == 0
    return folder


def trainable_model(model, **values):
    settings = make_settings(model, "unused", optimizer__lr=0.5, **values)
    return unwrap(load_trainable_model(load_spec(settings.model), settings, torch.float32)), settings


def test_each_image_is_encoded_once_and_the_run_is_the_stock_one(run, words, tmp_path):
    assert run_here(*words(tmp_path, *LAYERS, *RATE, "--plain")) == 0
    assert_same_run(run, tmp_path)
    assert sum(column(run, "images_encoded")) == 4
    assert sum(column(run, "images_reused")) > 4
    assert column(run, "vision_lr") == pytest.approx([rate * 2 / 3 for rate in column(run, "lr")])
    in_tower = [name for name in load_file(run / ADAPTER) if "vision_model" in name]
    assert {name.split(".layers.")[1][0] for name in in_tower} == {"2", "3"}
    assert "vLLM" in (run / "adapter" / "README.md").read_text()


def test_it_resumes_with_its_own_rate_and_with_a_full_cache(run, words, tmp_path, capsys):
    resumed = stopped_copy(run, tmp_path / "run", 2)
    no_room = ["--cache-dir", tmp_path / "cache", "--set", "fast.cache_gb=1e-9"]
    assert run_here(*words(resumed, *LAYERS, "--resume", *no_room)) == 0
    assert_same_run(resumed, run)
    assert column(resumed, "vision_lr") == column(run, "vision_lr")
    assert not any(column(resumed, "images_reused")[2:])
    printed = " ".join("".join(capsys.readouterr()).split())
    assert "2 layers at the end of the tower" in printed and "over the cap" in printed


def test_evaluate_scores_both_models_from_the_runs_store(run, tmp_path):
    stored = set((run.parent / "cache").rglob("*.features"))
    fast, plain = (
        vf.evaluate(run, output=tmp_path / f"{plain}.json", plain=plain, max_new_tokens=3) for plain in (False, True)
    )
    for side in ("base", "tuned"):
        assert fast.scores["loss"][side] == pytest.approx(plain.scores["loss"][side], rel=1e-4)
    assert fast.scores["loss"]["tuned"] == pytest.approx(column(run, "val_loss")[-1], rel=1e-4)
    assert set((run.parent / "cache").rglob("*.features")) == stored


def test_init_from_keeps_the_layers(run, words, tmp_path):
    assert run_here(*words(tmp_path, "--init-from", run, "--lr", 0, "--max-steps", 1)) == 0
    torch.testing.assert_close(load_file(tmp_path / ADAPTER), load_file(run / ADAPTER))


def test_full_trains_the_same_layers_whole(words, model, summary, tmp_path):
    assert run_here(*words(tmp_path, *LAYERS, "--full", "--freeze-vision", "--max-steps", 1)) == 0
    before, after = load_file(model / "model.safetensors"), load_file(tmp_path / MODEL)
    changed = [name for name in before if "vision_model" in name and not torch.equal(before[name], after[name])]
    assert {name.partition(".layers.")[2][:1] for name in changed} == {"2", "3"}
    assert "vision_cache" in summary(tmp_path)["fast_path"]


def test_the_key_of_the_store_follows_the_cut_and_not_the_adapter(model):
    def key(layers, rank=16):
        base, settings = trainable_model(model, model__train_vision_layers=layers, lora__rank=rank)
        return feature_fingerprint(base, load_spec(settings.model), torch.float32, find_cut(base, settings))

    assert key(1) == key(1, rank=2)
    assert len({key(None), key(0), key(1), key(4)}) == 4


def test_only_the_tail_of_the_tower_has_dropout(model):
    base, _ = trainable_model(model, model__train_vision_layers=1)
    assert [layer.training for layer in base.model.vision_model.encoder.layers] == [False, False, False, True]


OLD_SHARE = upgrade_recipe({}, 3)["optimizer.connector_lr_share"]


@pytest.mark.parametrize(
    ("values", "tower", "connector"),
    [
        ({}, 0.5, 0.05),
        ({"optimizer__vision_lr": 0.2}, 0.2, 0.2),
        ({"optimizer__connector_lr_share": OLD_SHARE}, 0.5, 0.5),
        ({"model__full": True, "model__freeze_vision": True}, 0.5, 0.5),
        ({"optimizer__factory": partial(torch.optim.SGD, lr=0.5), "optimizer__vision_lr": 0.2}, 0.2, 0.2),
    ],
)
def test_rates(model, values, tower, connector):
    base, settings = trainable_model(model, model__train_vision_layers=1, **values)
    trained = {name: weight for name, weight in base.named_parameters() if weight.requires_grad}
    optimizer = make_optimizer(trained, settings, vision_rates(base, settings))
    groups = optimizer.param_groups
    for part, rate in [("text_model", 0.5), ("vision_model", tower), ("connector", connector)]:
        assert {group["lr"] for group in groups if any(part in name for name in group["param_names"])} == {rate}
    logged = {name: groups[number]["lr"] for name, number in logged_groups(optimizer, base).items()}
    assert logged == {"lr": 0.5, "vision_lr": connector}


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (("--train-vision-layers", 5), "uses only 4"),
        ((*LAYERS, "--train-vision"), "Keep one"),
        ((*LAYERS, "--full"), "add --freeze-vision"),
        (RATE, "trains neither"),
    ],
)
def test_refusals(words, tmp_path, capsys, more, message):
    assert run_here(*words(tmp_path, *more)) == 2
    assert message in " ".join(capsys.readouterr().err.split())
