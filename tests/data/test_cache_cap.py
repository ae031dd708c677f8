import base64
import gc
import json
import multiprocessing
import os

import pytest
import torch
from PIL import Image

from tests.support.data import draw, read_jsonl, write_jsonl
from tests.support.runs import column, make_settings, run_here, train_flags
from vlm_finetune import FinetuneDataModule
from vlm_finetune.data.index.reading import read_rows
from vlm_finetune.data.media.images import load_image
from vlm_finetune.data.sources.memory import as_dataset
from vlm_finetune.engine.vision.store import FeatureStore
from vlm_finetune.utils import cache


def embedded(folder, name, seed=0):
    contents = (draw(folder / "drawn.bmp", seed + n, (64, 64)).read_bytes() for n in range(4))
    addresses = (f"data:image/bmp;base64,{base64.b64encode(content).decode()}" for content in contents)
    return write_jsonl(
        folder / name, [{"image": each, "question": "What is it?", "answer": "red"} for each in addresses]
    )


def end_runs():
    """As the end of this process would."""
    cache._copies_in_use.clear()  # noqa: SLF001
    gc.collect()


def kept(root):
    return [sum(path.is_dir() for path in root.glob(f"{kind}/*")) for kind in ("index", "copies")]


@pytest.fixture
def root(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def scanned(tiny_model, root):
    def scanned(path, cap=None):
        settings = make_settings(tiny_model, path, fast__cache_dir=str(root), fast__cache_gb=cap and cap / 1e9)
        return FinetuneDataModule(settings).splits[0]

    return scanned


def test_a_scan_evicts_what_was_used_longest_ago(folder, root, scanned):
    """A dataset takes about 55,000 bytes."""
    paths = [embedded(folder, f"{n}.jsonl", 4 * n) for n in range(3)]
    places = [(split.index.folder, split.rows()[0].images[0].path) for split in map(scanned, paths[:2])]
    scanned(paths[0])
    end_runs()
    scanned(paths[2], cap=120_000)
    assert [[os.path.exists(place) for place in own] for own in places] == [[True, True], [False, False]]  # noqa: PTH110
    assert sum(path.stat().st_size for path in root.rglob("*") if path.is_file()) <= 120_000


def test_features_and_indexes_evict_each_other(folder, root, scanned):
    path, entry = embedded(folder, "a.jsonl"), {"embeds": torch.zeros(10_000)}
    live = scanned(path)
    store = FeatureStore(root / "features", "a" * 32, 60_000, root)
    store.put("image", entry)
    assert (store.is_full, kept(root), len(live.rows())) == (True, [1, 1], 4)
    del live
    end_runs()
    store = FeatureStore(root / "features", "a" * 32, 60_000, root)
    store.put("image", entry)
    assert (store.get("image") is not None, kept(root)[1]) == (True, 0)
    scanned(path, cap=60_000)
    assert (store.get("image"), kept(root)) == (None, [1, 1])


def test_a_folder_of_the_users_own_features_is_left_alone(folder, root, scanned):
    (own := root / "features" / "train" / "0.npy").parent.mkdir(parents=True)
    own.write_bytes(bytes(100_000))
    scanned(embedded(folder, "a.jsonl"), cap=60_000)
    assert own.read_bytes() == bytes(100_000)


def test_another_process_keeps_what_it_uses_until_it_is_killed(folder, root, scanned):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def run(path):
        split = scanned(path)
        while theirs.send([load_image(row.images[0]).size for row in split.rows()]) is None:
            theirs.recv()

    (process := context.Process(target=run, args=(embedded(folder, "a.jsonl"),), daemon=True)).start()
    theirs.close()
    assert ours.recv() == [(64, 64)] * 4
    cache.trim(root, 0)
    ours.send(None)
    assert (ours.recv(), kept(root)) == ([(64, 64)] * 4, [1, 1])
    process.kill()
    process.join()
    cache.trim(root, 0)
    assert kept(root) == [0, 0]


def test_rows_to_answer_keep_their_images_and_evict_others(folder, root, scanned):
    scanned(embedded(folder, "a.jsonl"))
    end_runs()
    settings = make_settings("unused", path := embedded(folder, "b.jsonl", 4), fast__cache_dir=str(root))
    settings.fast.cache_gb = 0
    rows = [row for _, row in read_rows(str(path), None, settings)]
    assert kept(root) == [0, 1]
    cache.trim(root, 0)
    assert [load_image(row.images[0]).size for row in rows] == [(64, 64)] * 4


def test_what_cannot_be_made_again_stays(root, scanned):
    path = as_dataset([{"image": Image.new("RGB", (9, 9)), "question": "What is it?", "answer": "red"}], str(root))
    (own := root / "index" / "mine" / "notes.txt").parent.mkdir(parents=True)
    own.write_text("mine")
    scanned(path)
    end_runs()
    cache.trim(root, 0)
    assert [each.name for each in (root / "index").iterdir() if each.is_dir()] == ["mine"]
    assert load_image(scanned(path).rows()[0].images[0]).size == (9, 9)


def test_a_run_resumes_and_answers_after_eviction(tiny_model, folder, root, tmp_path):
    path, run, output = embedded(folder, "a.jsonl"), tmp_path / "run", tmp_path / "out.jsonl"
    flags = train_flags(tiny_model, path, run, "--cache-dir", root, "--set", "fast.cache_gb=0", "--eval-dataset", path)
    commands = [
        [*flags, "--max-steps", 1],
        [*flags, "--max-steps", 2, "--resume"],
        ["evaluate", run, "--max-new-tokens", 2, "--output", tmp_path / "scores.json"],
        ["predict", run, "--dataset", path, "--max-new-tokens", 2, "--output", output],
    ]
    for command in commands:
        assert run_here(*command) == 0
        end_runs()
        assert kept(root)[1] == 1
        cache.trim(root, 0)
        assert kept(root) == [0, 0]
    assert column(run, "step") == [1, 2]
    assert len(json.loads((tmp_path / "scores.json").read_text())["answers"]) == len(read_jsonl(output)) == 4
