import json
import shutil
from html.parser import HTMLParser

import pytest
from PIL import Image

from tests.support.data import draw, read_jsonl, write_jsonl
from tests.support.families import BUILDERS
from tests.support.runs import make_settings, run_here, run_process, train_flags
from vlm_finetune import FinetuneDataModule
from vlm_finetune.data.batch import BatchPlan
from vlm_finetune.engine.fast_path import FastPath
from vlm_finetune.engine.tree.collate import FastCollator

END = "<end_of_utterance>"


@pytest.fixture
def check(tiny_model, tmp_path, capsys):
    def run(dataset, *more, model=tiny_model, status=0):
        assert run_here("check", *train_flags(model, dataset, tmp_path / "run", *more)) == status
        output = capsys.readouterr().out
        return json.loads(output) if "--json" in more else output

    return run


def test_it_shows_what_was_recognised_and_needs_no_weights(check, tiny_model, dataset, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    output = check(dataset, model=model)
    assert "13 rows about 4 images" in output
    assert "columns (question, answer, image) in 11 rows; messages (messages, images) in 2 rows" in output
    assert f"Image root {dataset.parent}" in output
    assert f"What colour is this?{END}\nAssistant:[[ red 0{END}]]" in output
    assert not (tmp_path / "run").exists()


def test_a_new_process_prints_nothing_but_the_json(tiny_model, dataset, tmp_path):
    done = run_process("check", *train_flags(tiny_model, dataset, tmp_path / "run", "--json"))
    assert len(json.loads(done.stdout)["rows"]) == 13


def test_json_has_every_row(check, dataset):
    found = check(dataset, "--json")
    assert (found["steps"], found["train"]["images"], len(found["rows"])) == (24, 4, 13)
    row, lengths = found["rows"][9], sorted(row["tokens"] for row in found["rows"])
    assert row["rendered"] == (
        f"<s>User:<image>one<image>two{END}\nAssistant: green{END}\nUser: What is it?{END}\nAssistant: blue{END}\n"
    )
    assert row["supervised"] == [f" green{END}", f" blue{END}"]
    assert [found["train"]["tokens"][name] for name in ("min", "p50", "max")] == [lengths[0], lengths[6], lengths[-1]]


def test_duplicates_and_overlap_go_by_content(check, tmp_path):
    for name, seed in {"a": 0, "copy": 0, "b": 1, "c": 2}.items():
        draw(tmp_path / f"{name}.png", seed)
    train, validation = (
        write_jsonl(tmp_path / file, [{"image": f"{name}.png", "question": "Q", "answer": "A"} for name in names])
        for file, names in (("one.jsonl", ["a", "b", "copy"]), ("two.jsonl", ["c", "copy", "a"]))
    )
    found = check(train, "--eval-dataset", validation, "--json")
    assert found["train"]["duplicates"] == {
        "rows": 1,
        "examples": [{"location": f"{train}:3", "repeats": f"{train}:1"}],
    }
    assert found["images_in_both"] == {
        "images": 1,
        "validation_rows": 2,
        "examples": [str(tmp_path / "copy.png")],
        "rows_by_link": {"image": 2, "near_copy": 0, "document": 0, "prompt": 0, "group": 0},
    }


def test_more_epochs_than_a_seed_can_count_are_planned(check, dataset):
    found = check(dataset, "--max-steps", 10**12, "--json")
    assert (found["steps"], found["fast_path"]["image_encodings"]["stock"]) == (10**12, 11 * 10**12 // 4)


def test_the_counts_of_work_are_those_of_the_real_batches(check, tiny_model, dataset):
    data = FinetuneDataModule(make_settings(tiny_model, dataset, data__gbs=4, trainer__max_epochs=1))

    def tokens():
        return sum(each.inputs["input_ids"].numel() for step in data.train_dataloader() for each in step.micro_batches)

    stock = tokens()
    data.use_plan(
        BatchPlan(FastCollator(data.encoder, data.train_dataloader().dataset.collator.dtype, FastPath()), True, True)
    )
    fast = check(dataset, "--epochs", 1, "--json")["fast_path"]
    assert (fast["tokens"], fast["image_encodings"]) == ({"stock": stock, "fast": tokens()}, {"stock": 11, "fast": 4})
    assert 0 < fast["saved_share"] < 1
    assert check(dataset, "--plain", "--json")["fast_path"]["saved_share"] == 0


@pytest.mark.parametrize(
    ("family", "more"), [("idefics3", ()), ("qwen3_vl", ()), ("mllama", ()), ("qwen3_vl", ("--train-vision-layers", 0))]
)
def test_the_store_has_the_size_that_was_foretold(family, more, check, dataset, tmp_path):
    from safetensors.torch import load

    model, flags = BUILDERS[family](tmp_path / "model"), ["--epochs", 1, "--cache-dir", tmp_path / "cache", *more]
    store = check(dataset, *flags, "--json", model=model)["feature_store"]
    assert run_here(*train_flags(model, dataset, tmp_path / "run", *flags, "--disable-ckpt")) == 0
    entries = [load(path.read_bytes()[4:]) for path in (tmp_path / "cache").rglob("*.features")]
    size = sum(tensor.nbytes for entry in entries for tensor in entry.values() if tensor.is_floating_point())
    assert (store["images"], store["bytes"]) == (len(entries), size)


def test_the_memory_estimate_follows_the_flags(check, dataset):
    def memory(*flags):
        return check(dataset, "--json", "--rows", 0, *flags)["memory_bytes"]

    usual = memory()
    assert memory("--mbs", 1)["activations"] < usual["activations"] < memory("--plain")["activations"]
    assert memory("--precision", "bf16")["weights"] < usual["weights"]
    state, sharded = "gradients_and_optimizer", ["--strategy", "fsdp2", "--devices", 4]
    assert memory(*sharded)[state] == usual[state]  # an adapter stays whole
    assert memory("--full", *sharded)[state] == memory("--full")[state] / 4


def test_a_plan_for_gpus_can_be_checked_without_one(check, dataset):
    assert check(dataset, "--accelerator", "gpu", "--devices", 8, "--precision", "auto", "--json")["steps"] == 24


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_text_models(family, check, tmp_path):
    path = write_jsonl(
        tmp_path / "a.jsonl", [{"question": "Say hi.", "answer": "Hi!"}, {"text": "one two three " * 50}]
    )
    found = check(path, "--max-length", 90, "--truncate", "--json", model=BUILDERS[family](tmp_path / "model"))
    assert "Hi!" in found["rows"][0]["supervised"][0]
    assert (found["truncated_rows"], found["rows"][1]["tokens"], found["rows"][1]["truncated"]) == (1, 90, True)


@pytest.mark.parametrize("family", ["idefics3", "qwen2_vl", "gemma3", "llava", "mllama"])
def test_tiny_and_thin_images_reach_every_family(family, tmp_path):
    rows = []
    for size in [(1, 1), (1, 3000), (3000, 2), (3, 3)]:
        Image.new("RGB", size, "red").save(path := tmp_path / f"{size[0]}x{size[1]}.png")
        rows.append({"image": path.name, "question": "Q", "answer": "A"})
    settings = make_settings(BUILDERS[family](tmp_path / "model"), write_jsonl(tmp_path / "a.jsonl", rows))
    (step,) = FinetuneDataModule(settings).train_dataloader()
    assert sum(len(batch.rows) for batch in step.micro_batches) == 4


def test_bad_rows_end_it_after_the_rest_is_shown(check, dataset, tmp_path):
    path = write_jsonl(
        tmp_path / "a.jsonl", [*read_jsonl(dataset)[:2], {"image": "gone.png", "question": "Q", "answer": "A"}]
    )
    found = check(path, "--image-root", dataset.parent, "--json", status=2)
    assert (found["train"]["rows"], [row["location"] for row in found["bad_rows"]]) == (2, [f"{path}:3"])
    assert "Skipped: 1 bad row" in check(path, "--image-root", dataset.parent, "--skip-bad-rows")


def test_the_page_stands_alone_and_keeps_text_as_text(check, tmp_path):
    typed = '</pre><script>alert(1)</script><a href="x">&amp;\x1b[2J'
    image = draw(tmp_path / '"><b>.png', 0, (2000, 1000))
    path = write_jsonl(tmp_path / "<i>.jsonl", [{"image": image.name, "question": typed, "answer": typed, typed: 1}])
    assert "\x1b" not in check(path, "--report", tmp_path / "out" / "check.html")

    tags, marked = [], []

    class Page(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append((tag, dict(attributes)))

        def handle_data(self, data):
            marked.extend([data] if tags and tags[-1][0] == "mark" else [])

    Page().feed((tmp_path / "out" / "check.html").read_text(encoding="utf-8"))
    assert not {"script", "a", "b", "i", "link"} & {tag for tag, _ in tags}
    sources = [attributes["src"] for _, attributes in tags if "src" in attributes]
    assert {source[:15] for source in sources} == {"data:image/jpeg"} and sum(map(len, sources)) < 50_000
    assert f" {typed}{END}".replace("\x1b", "\\x1b") in marked


def test_the_report_cannot_overwrite_the_data(check, dataset):
    before = dataset.read_bytes()
    check(dataset, "--report", dataset, status=2)
    assert dataset.read_bytes() == before
