import multiprocessing
import os
import shutil

import pytest
import torch

from tests.support.data import draw, write_jsonl
from tests.support.runs import column, make_settings, run_here, train_flags
from tests.support.steps import one_step
from tests.support.tiny import save_tiny_idefics
from vlm_finetune.engine.vision.store import FeatureStore


def features(number):
    return {"embeds": torch.full((250,), float(number))}


def stored_bytes(root):
    return sum(path.stat().st_size for path in root.rglob("*.features"))


def test_round_trip(tmp_path):
    store, entry = FeatureStore(tmp_path, "a"), {"embeds": torch.randn(3, 4).bfloat16(), "grid": torch.tensor([1, 2])}
    store.put("image", entry)
    torch.testing.assert_close(FeatureStore(tmp_path, "a").get("image"), entry, rtol=0, atol=0)
    assert FeatureStore(tmp_path, "b").get("image") is None


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-1], lambda data: data[:-9] + b"\x01" + data[-8:], lambda data: b"junk" * 99],
)
def test_damaged_entry_is_a_miss_and_is_replaced(tmp_path, damage):
    store = FeatureStore(tmp_path, "a")
    store.put("image", features(1))
    (path,) = tmp_path.rglob("*.features")
    path.write_bytes(damage(path.read_bytes()))
    assert store.get("image") is None
    store.put("image", features(1))
    torch.testing.assert_close(store.get("image"), features(1))


def test_entry_under_another_name_is_not_served(tmp_path):
    store = FeatureStore(tmp_path, "a")
    store.put("one", features(1))
    shutil.copy(tmp_path / "a/one.features", tmp_path / "a/two.features")
    assert store.get("two") is None


def test_full_store_evicts_other_runs_then_stops_adding(tmp_path):
    earlier = FeatureStore(tmp_path, "e" * 32, cap_bytes=5000)
    for number in range(4):
        earlier.put(str(number), features(number))
    store = FeatureStore(tmp_path, "f" * 32, cap_bytes=5000)
    for number in range(9):
        store.put(str(number), features(number))
        assert stored_bytes(tmp_path) <= 5000
    assert [number for number in range(9) if store.get(str(number))] == [0, 1, 2, 3]
    assert not list(earlier.folder.iterdir())
    assert store.is_full


def fill(store):
    for number in range(60):
        store.put(str(number), features(number))
        for other in range(number):
            found = store.get(str(other))
            assert found is None or found["embeds"].tolist() == [other] * 250


def test_processes_share_one_cap(tmp_path):
    store = FeatureStore(tmp_path, "a" * 32, cap_bytes=40_000)
    writers = [multiprocessing.get_context("fork").Process(target=fill, args=(store,)) for _ in range(4)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert [writer.exitcode for writer in writers] == [0] * 4
    assert 38_000 < stored_bytes(tmp_path) <= 40_000
    assert not list(tmp_path.rglob("*.partial"))


@pytest.mark.parametrize("change", ["weights", "image", "budget", "precision"])
def test_no_stale_features(tmp_path, change):
    model, image = save_tiny_idefics(tmp_path / "model"), draw(tmp_path / "a.bmp", 0)
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"image": "a.bmp", "question": "What is it?", "answer": "red"}])

    def step(cache, **values):
        return one_step(make_settings(model, rows, fast__cache_dir=str(tmp_path / cache), **values))[0].latest_metrics

    before, values = step("cache"), {}
    if change == "weights":
        save_tiny_idefics(model, seed=1)
    elif change == "image":  # with the same name, size and modification time
        status = image.stat()
        os.utime(draw(image, 4), ns=(status.st_atime_ns, status.st_mtime_ns))
    else:
        values = {"model__max_image_tokens": 4} if change == "budget" else {"model__precision": "bf16"}
    after = step("cache", **values)
    assert after["images_encoded"] == 1
    assert after["loss"] == step("empty", **values)["loss"] != before["loss"]


def test_training_goes_on_when_nothing_fits(tiny_model, dataset, tmp_path):
    for name, cap in [("roomy", 1), ("full", 1e-9)]:
        flags = ["--cache-dir", tmp_path / f"{name}-cache", "--set", f"fast.cache_gb={cap}", "--epochs", 2]
        assert run_here(*train_flags(tiny_model, dataset, tmp_path / name, *flags)) == 0
    assert column(tmp_path / "full", "loss") == column(tmp_path / "roomy", "loss")
    assert sum(column(tmp_path / "roomy", "images_encoded")) == 4 < sum(column(tmp_path / "full", "images_encoded"))
    assert stored_bytes(tmp_path / "full-cache") == 0


@pytest.mark.parametrize(("epochs", "stored"), [(1, 0), (2, 6)])
def test_default_store_keeps_only_images_that_recur(tiny_model, tmp_path, monkeypatch, epochs, stored):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    rows = [{"image": draw(tmp_path / f"{n}.png", n).name, "question": "x", "answer": "y"} for n in range(6)]
    flags = train_flags(tiny_model, write_jsonl(tmp_path / "rows.jsonl", rows), tmp_path / "run", "--epochs", epochs)
    assert run_here(*flags) == 0
    assert len(list((tmp_path / "cache").rglob("*.features"))) == stored
    assert sum(column(tmp_path / "run", "images_encoded")) == 6


@pytest.mark.parametrize("overflow", [torch.inf, -torch.inf, torch.nan])
def test_features_that_have_overflowed_are_not_stored(tmp_path, overflow):
    store = FeatureStore(tmp_path, "a")
    store.put("bad", {"embeds": torch.tensor([1.0, overflow]).half(), "grid": torch.tensor([1, 2])})
    store.put("good", {"embeds": torch.ones(2).half()})
    assert store.get("bad") is None
    assert store.get("good") is not None
