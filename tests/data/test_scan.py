import hashlib
import json
import os
import sys

import pytest
import torch
from PIL import Image

from tests.support.data import chat, draw, read_jsonl, write_jsonl
from tests.support.families import BUILDERS
from tests.support.runs import make_settings, run_process
from vlm_finetune import FinetuneDataModule, UserError
from vlm_finetune.data.index import damaged_images, parallel, scan
from vlm_finetune.data.index.reading import json_line, read_rows
from vlm_finetune.data.media.images import inspect_image

GOOD = [{"image": f"{name}.png", "question": "What is it?", "answer": "red"} for name in "ab"]


@pytest.fixture
def module(tiny_model):
    return lambda path, **values: FinetuneDataModule(make_settings(tiny_model, path, **values))


def answers(data):
    return [row.answer for row in data.splits[0].rows()]


def cut_image(path):
    Image.effect_noise((64, 64), 60).save(path)
    path.write_bytes(path.read_bytes()[:-500])


@pytest.fixture
def flawed(folder):
    cut_image(folder / "cut.jpg")
    flaws = [
        {"image": "gone.png"},
        {"image": "cut.jpg"},
        {"answer": " "},
        {"answer": "<global-img>"},
        {"answer": "no " * 600},
    ]
    path = write_jsonl(folder / "flawed.jsonl", [GOOD[0], *(GOOD[0] | flaw for flaw in flaws), GOOD[1]])
    path.write_text(path.read_text() + "{oops\n")
    return path


def test_all_bad_rows_are_reported_together(flawed, folder, module):
    validation = write_jsonl(folder / "val.jsonl", [GOOD[0], GOOD[0] | {"image": "cut.jpg"}])
    with pytest.raises(UserError) as error:
        module(flawed, data__eval_dataset=str(validation)).prepare_data()
    lines = dict(
        line.strip().removeprefix(f"{folder}/").split(": ", 1)
        for line in str(error.value).splitlines()
        if line[0] == " "
    )
    causes = {
        2: "does not exist",
        3: "truncated",
        4: "no answer",
        5: "<global-img>",
        6: "limit of 512",
        8: "not valid JSON",
    }
    expected = {f"flawed.jsonl:{line}": cause for line, cause in causes.items()} | {"val.jsonl:2": "truncated"}
    assert lines.keys() == expected.keys()
    assert all(cause in lines[place] for place, cause in expected.items())


def test_skipping_gives_the_clean_files_run_and_a_list(flawed, folder, module):
    skipping, clean = module(flawed, data__skip_bad_rows=True), module(write_jsonl(folder / "clean.jsonl", GOOD))
    assert skipping.splits[0].index.summary["digest"] == clean.splits[0].index.summary["digest"]
    skipping.save_skipped_rows(folder / "skipped_rows.jsonl")
    assert [line["location"][-1] for line in read_jsonl(folder / "skipped_rows.jsonl")] == list("234568")


def test_the_digest_that_saved_runs_hold_never_changes(folder, module):
    turns = [["user", [None, "What is it?"], True], ["assistant", ["red"], True]]
    content = json.dumps([turns, [hashlib.sha256((folder / "a.png").read_bytes()).hexdigest()[:32]]])
    index = module(write_jsonl(folder / "a.jsonl", GOOD[:1])).splits[0].index
    assert index.summary["digest"] == hashlib.sha256(content.encode()).hexdigest()


def test_a_trial_decodes_only_its_own_images_and_only_once(folder, module, monkeypatch):
    rows = [GOOD[0] | {"image": draw(folder / f"{seed}.png", seed).name} for seed in range(12)]
    path, decoded = write_jsonl(folder / "a.jsonl", rows), []
    monkeypatch.setattr(damaged_images, "perceptual_hash", lambda image: decoded.append(image) or bytes(32))
    for steps in (2, 2, 3):
        data = module(path, data__gbs=2, trainer__max_steps=steps)
        used = {data.splits[0].index.row(row).images[0] for step in range(steps) for row in data.sampler.rows_of(step)}
        assert (set(decoded), len(decoded)) == (used, 2 * steps)


def test_an_index_is_reused_until_anything_changes(folder, module, monkeypatch):
    path = write_jsonl(folder / "rows" / "a.jsonl", [*GOOD, GOOD[0] | {"image": "c.png"}])

    def images():
        return [row.images[0] for row in module(path, data__skip_bad_rows=True).splits[0].rows()]

    before = images()
    with monkeypatch.context() as patch:
        patch.setattr(scan, "write_index", lambda *_: pytest.fail("scanned again"))
        assert images() == before
    added = inspect_image(draw(folder / "c.png", 5))
    assert images() == [*before, added]
    changed = inspect_image(draw(folder / "a.png", 6))
    assert images()[0] == changed
    nearer = [inspect_image(draw(path.parent / f"{name}.png", 7)) for name in "abc"]
    assert images() == nearer


def test_processes_give_the_same_index(flawed, tmp_path, module, monkeypatch):
    def index(cache):
        return module(flawed, data__skip_bad_rows=True, fast__cache_dir=str(tmp_path / cache)).splits[0].index

    alone = index("alone")
    monkeypatch.setattr(parallel, "SERIAL_SECONDS", 0)
    monkeypatch.setattr(parallel, "core_count", lambda: 2)
    monkeypatch.setattr(scan, "TASK_ROWS", 1)
    assert os.getpid() not in set(parallel.map_in_order(process_id, range(4)))
    for name in ("rows.jsonl", "facts.npy", "bad_rows.jsonl", "summary.json"):
        assert (index("together").folder / name).read_bytes() == (alone.folder / name).read_bytes()


def test_workers_do_not_outlive_a_killed_scan():
    script = (
        "import os, time; from vlm_finetune.data.index import parallel\n"
        "parallel.SERIAL_SECONDS, parallel.core_count = 0, lambda: 2\n"
        "for _ in parallel.map_in_order(time.sleep, [0, 60, 60]): os.kill(os.getpid(), 9)"
    )
    # The workers hold the output pipes, so this returns only when they have gone.
    assert run_process("-c", script, command=[sys.executable], timeout=30).returncode == -9


def process_id(_):
    return os.getpid()


def test_truncation_never_cuts_an_image_or_leaves_no_label(folder, module):
    row = chat([None, "one"], "red green blue", [None, "two"], "black white", images=["a.png", "b.png"])
    path = write_jsonl(folder / "a.jsonl", [row])
    data = module(path)
    encoder, whole = data.encoder, data.encoder.encode(data.splits[0].rows()[0])
    first_label, (start, stop) = int(whole.supervised.argmax()), whole.image_spans[1]
    for limit in (5, first_label, first_label + 1, start, start + 3, stop - 1, stop, len(whole) - 1):
        data = module(path, data__max_length=limit, data__truncate=True)
        data.encoder = encoder
        if limit <= first_label:
            with pytest.raises(UserError, match="would keep none of its answer"):
                data.prepare_data()
            continue
        (step,) = data.train_dataloader()
        (batch,), (cut,) = step.micro_batches, step.micro_batches[0].rows
        assert len(cut) <= limit
        assert torch.equal(batch.inputs["input_ids"][0], torch.from_numpy(whole.input_ids[: len(cut)]))
        assert cut.image_spans == whole.image_spans[: 1 + (limit >= stop)]
        assert step.supervised_tokens == len(batch.labels.targets) == whole.supervised[:limit].sum() > 0


def test_a_pass_of_mllama_has_rows_with_equally_many_images(folder, tmp_path):
    rows = [*GOOD, chat([None, None, "one"], "red", images=["a.png", "b.png"]), chat("one", "two")]
    settings = make_settings(BUILDERS["mllama"](tmp_path / "model"), write_jsonl(folder / "a.jsonl", rows))
    (step,) = FinetuneDataModule(settings).train_dataloader()
    assert sorted([len(row.images) for row in batch.rows] for batch in step.micro_batches) == [[0], [1, 1], [2]]


def test_validation_rows_are_never_the_training_rows_by_accident(folder, module):
    path = write_jsonl(folder / "train.jsonl", GOOD)
    with pytest.raises(UserError, match="has no splits"):
        module(path, data__eval_split="test").prepare_data()
    with pytest.raises(UserError, match="no validation or test split"):
        module(folder, data__eval_dataset=str(folder)).prepare_data()
    write_jsonl(folder / "test.jsonl", GOOD[:1])
    assert [len(split) for split in module(folder, data__eval_dataset=str(folder)).splits] == [2, 1]


def test_a_mistyped_column_is_refused(folder, module):
    with pytest.raises(UserError, match=r"no column anser\. Did you mean answer"):
        module(write_jsonl(folder / "a.jsonl", GOOD), data__answer_column="anser").prepare_data()


def test_an_unknown_answer_column_is_pointed_out(folder, module):
    with pytest.raises(UserError, match=r"(?s)no answer.*assistant: A.*--answer-column gt"):
        module(write_jsonl(folder / "a.jsonl", [{"question": "Q", "gt": "A"}])).prepare_data()


def test_each_caption_in_a_list_is_a_row(folder, module):
    path = write_jsonl(folder / "a.jsonl", [{"image": "a.png", "caption": ["red", "blue"]}])
    assert answers(module(path, data__prompt="Describe.")) == ["red", "blue"]


def test_predictions_are_training_data_wherever_they_are_written(folder, tmp_path, module):
    rows = [{"image": "a.png", "question": "Q"}, chat([None, "Q"], images=["b.png"]), GOOD[0], chat("Q", "old")]
    source, output = write_jsonl(folder / "a.jsonl", rows), tmp_path / "far" / "away" / "out.jsonl"
    source.write_text(source.read_text().replace('"Q"}', '"Q", "price": 1.50}', 1))
    output.parent.mkdir(parents=True)
    records = read_rows(str(source), None, module(source).settings)
    output.write_text("".join(json_line(record, output, prediction="new") for record, _ in records))
    assert output.read_text().startswith('{"image": "a.png", "question": "Q", "price": 1.50, ')
    assert answers(module(output, data__ignore_keys="prediction", data__skip_bad_rows=True)) == ["red", "old"]
    with pytest.raises(UserError, match=r"In 2 rows of .* the prediction differs .* --ignore-keys prediction"):
        module(output).prepare_data()
    assert answers(module(output, data__answer_column="prediction")) == ["new"] * 4


def test_embedded_images_are_written_back_as_files(folder, tmp_path, module):
    import datasets

    row = {"image": {"bytes": (folder / "a.png").read_bytes(), "path": "x.png"}, "question": "Q"}
    datasets.Dataset.from_list([row]).to_parquet(source := tmp_path / "a.parquet")
    ((record, original),) = read_rows(str(source), None, module(source).settings)
    (output := tmp_path / "out.jsonl").write_text(json_line(record, output, prediction="new"))
    (image,) = module(output).splits[0].rows()[0].images
    assert (image.digest, image.path) == (original.images[0].digest, read_jsonl(output)[0]["image"])
    assert image.path.startswith(str(tmp_path / "out_images"))
