"""`export --format gguf`, on tiny models. tests/end_to_end/test_real_model.py has the real one."""

import json
import re
import shutil
import sys
from dataclasses import replace

import psutil
import pytest
import torch

import vlm_finetune as vf
from tests.support.data import draw, write_jsonl
from tests.support.families import BUILDERS, real_template, save_tiny_causal, save_tiny_qwen3_vl
from tests.support.llama_cpp import (
    chat,
    converter_or_skip,
    open_gguf,
    printed_command,
    qwen_vocabulary,
    save_convertible,
    smol_vocabulary,
)
from tests.support.runs import ROOT, run_here, train_flags
from vlm_finetune.commands.export.gguf.check import check_in_server, judge_replies, next_token_log_probs
from vlm_finetune.commands.export.gguf.converter import SCRIPT, SOURCE_RELEASE, find_converter
from vlm_finetune.commands.export.gguf.exporter import GgufExporter, local_command
from vlm_finetune.commands.export.gguf.server import Command, serving
from vlm_finetune.commands.export.gguf.template import gguf_template
from vlm_finetune.data.media.images import inspect_image
from vlm_finetune.data.row import Row, Turn
from vlm_finetune.runs.saved_run import SavedRun
from vlm_finetune.runs.weights import open_network
from vlm_finetune.utils.errors import RunError
from vlm_finetune.utils.ownership import FILE_LIST

pytestmark = pytest.mark.slow

SYSTEM, PROMPT = "Say \"{{ 7*7 }}\" \\n 'é'\nand stop.", "Read {{ it }}."
MARKER = "<__media_x1__>"
# What each template renders for an image, and what must stand there, given the tokens that llama.cpp adds itself.
IMAGE_TEXTS = {
    "smolvlm": ("<image>", MARKER),
    "qwen3_5": ("<|vision_start|><|image_pad|><|vision_end|>", MARKER),
    "gemma3": ("<start_of_image>", f"\n\n{MARKER}\n\n"),
    "gemma4": ("<|image|>", MARKER),
}


@pytest.mark.parametrize("family", IMAGE_TEXTS)
def test_template_makes_trainings_prompt_from_what_llama_server_gives_it(family, tmp_path):
    run = SavedRun.open(BUILDERS[family](tmp_path / "model"), {"system": SYSTEM})
    run.settings.data.prompt, image = PROMPT, inspect_image(draw(tmp_path / "0.png", 0))
    cases = [
        (False, [f"{MARKER}a__>b"], [(image, "a__>b")]),
        (False, [f"one{MARKER}{MARKER}two", "red", "three"], [("one", image, image, "two"), ("red",), ("three",)]),
        (False, [[{"type": "text", "text": "one"}]], [("one",)]),
        (False, [MARKER], [(image, PROMPT)]),
        (True, [MARKER], [(PROMPT, image)]),
    ]
    for run.settings.data.prompt_first, given, parts in cases:
        roles = ["user", "assistant", "user"]
        turns = tuple(Turn.of(role, *each) for role, each in zip(roles, parts, strict=False))
        found = run.spec.tokenizer.apply_chat_template(
            [{"role": role, "content": content} for role, content in zip(roles, given, strict=False)],
            chat_template=gguf_template(run),
            add_generation_prompt=True,
            enable_thinking=True,
            tokenize=False,
        )
        assert found == run.encoder.encode_prompt(Row("", turns).with_system(SYSTEM)).text.replace(*IMAGE_TEXTS[family])


def refusal(capsys, family, folder, *flags):
    """The model has no weights to load, so the refusal comes before any work."""
    (BUILDERS[family](folder / "model") / "model.safetensors").unlink()
    assert run_here("export", folder / "model", "--output", folder / "out", *flags) == 2
    assert not (folder / "out").exists()
    return capsys.readouterr().err


@pytest.mark.parametrize(
    ("family", "flags", "said"),
    [
        ("mllama", ["--format", "gguf"], "is a mllama, whose vision tower"),
        ("llava", ["--format", "gguf"], "is a llava, whose vision tower"),
        ("gemma4", ["--format", "gguf"], "is a gemma4, whose replies to images in llama.cpp differ"),
        ("t5", ["--format", "gguf"], "runs no seq2seq model"),
        ("llama", ["--format", "gguf"], "pip download --no-deps --no-binary llama-cpp-python"),
        ("llama", ["--format", "gguf", "--llama-cpp", "nowhere"], "--llama-cpp nowhere does not exist"),
        ("llama", ["--format", "gguf", "--llama-cpp", ROOT], f"has no {SCRIPT}"),
        (
            "llama",
            ["--format", "gguf", "--precision", "bf16"],
            "--gguf-type f16, q8_0 or q4_k_m, in place of --precision",
        ),
        ("llama", ["--gguf-type", "q8_0"], "--gguf-type goes with --format gguf"),
    ],
)
def test_refusals_need_no_llama_cpp(family, flags, said, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert said in refusal(capsys, family, tmp_path, *flags)


def test_a_family_that_the_converter_does_not_list_is_refused(tmp_path, capsys):
    script = converter_or_skip()
    assert f"which {script} does not list" in refusal(capsys, "llava_next", tmp_path, "--format", "gguf")


def test_the_converter_is_found_in_the_checkout_that_the_server_was_built_in(tmp_path, monkeypatch):
    (programs := tmp_path / "checkout/build/bin").mkdir(parents=True)
    (programs / "llama-server").touch(0o755)
    (script := tmp_path / "checkout" / SCRIPT).touch()
    (tmp_path / "llama-server").symlink_to(programs / "llama-server")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert find_converter(None) == find_converter(str(script.parent)) == find_converter(str(script)) == script


def export_with_converter(code, folder):
    """The converter lists Llama, and runs `code` in place of converting."""
    listing = "if len(sys.argv) == 2: print(' - LlamaForCausalLM MMPROJ models:'); sys.exit()"
    (folder / SCRIPT).write_text(f"import os, signal, sys, time\n{listing}\n{code}")
    model = BUILDERS["llama"](folder / "model")
    return run_here("export", model, "--format", "gguf", "--llama-cpp", folder, "--output", folder / "out")


def test_a_failed_conversion_is_explained_and_leaves_nothing(tmp_path, capsys):
    assert export_with_converter("raise NotImplementedError('unknown tokenizer')", tmp_path) == 1
    assert capsys.readouterr().err.endswith("It said:\n  NotImplementedError: unknown tokenizer\n")
    assert not (tmp_path / "out").exists()


def test_sigterm_leaves_no_file_and_no_process(tmp_path):
    # More than a pipe holds, so that the signal comes once the export is reading.
    started = f"open({str(tmp_path / 'pid')!r}, 'w').write(str(os.getpid())); print(' ' * 2**21, flush=True)"
    signalling = "time.sleep(0.2); os.kill(os.getppid(), signal.SIGTERM); time.sleep(60)"
    with pytest.raises(SystemExit, match="143"):
        export_with_converter(f"{started}; {signalling}", tmp_path)
    assert not (tmp_path / "out").exists()
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


def test_users_are_sent_to_the_tested_converter():
    assert f"LLAMA_SOURCE := {SOURCE_RELEASE}\n" in (ROOT / "Makefile").read_text()
    assert f"llama-cpp-python=={SOURCE_RELEASE}\n" in (ROOT / "docs/export.md").read_text()


def test_a_text_model_at_q8_0_that_thinks_and_whose_turns_end_with_an_unknown_token(tmp_path, capsys, monkeypatch):
    script = converter_or_skip()
    (core := smol_vocabulary()).add_special_tokens(["<|done|>"])
    model = save_convertible(save_tiny_causal, tmp_path / "model", core, model_type="llama")
    (model / "chat_template.jinja").write_text(real_template("qwen3").replace("<|im_end|>", "<|done|>"))
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"question": "Say hi.", "answer": "Hi!"}])
    assert run_here(*train_flags(model, rows, tmp_path / "run", "--max-steps", 2, "--plain", "--use-4bit")) == 0
    capsys.readouterr()

    flags = ["--format", "gguf", "--gguf-type", "q8_0", "--llama-cpp", script.parent]
    assert run_here("export", tmp_path / "run", *flags, "--output", tmp_path / "it's out") == 0
    printed = capsys.readouterr()
    # Random weights write at random, so four bits against eight is enough to change the answer.
    assert printed.err.count("Warning") == 1
    assert "differs from the run's on 1 of 1 row" in printed.err and "scored with --use-4bit" in printed.err
    assert "The run had --use-4bit" in printed.out
    assert float(re.search(r"by (\S+) on text\.", printed.out)[1]) < 0.1
    assert sorted(path.name for path in (tmp_path / "it's out").iterdir()) == [
        FILE_LIST,
        "README.md",
        "model-q8_0.gguf",
    ]
    assert printed_command(printed.out).words[1:3] == ["--model", str(tmp_path / "it's out/model-q8_0.gguf")]
    assert "llama-server --model model-q8_0.gguf" in (tmp_path / "it's out/README.md").read_text()

    monkeypatch.setenv("PATH", str(tmp_path))
    if not (script.parent / "build").exists():
        run = SavedRun.open(tmp_path / "run", {})
        unchecked = replace(run, flags={"llama_cpp": str(script)})
        assert "unchecked" in GgufExporter().check(tmp_path, unchecked, torch.float32, torch.empty(0))


def test_q4_k_m_is_made_by_llama_cpps_quantiser(tmp_path):
    converter_or_skip()
    wide = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.02}  # a block has 256 weights
    model = save_convertible(save_tiny_causal, tmp_path / "model", smol_vocabulary(), model_type="llama", **wide)
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"question": "Say hi.", "answer": "Hi!"}])
    assert run_here(*train_flags(model, rows, tmp_path / "run", "--max-steps", 1, "--lr", 0.003, "--plain")) == 0
    export = vf.export(tmp_path / "run", tmp_path / "gguf", format="gguf", gguf_type="q4_k_m", check_rows=0)
    assert [path.name for path in export.folder.glob("*.gguf")] == ["model-q4_k_m.gguf"]
    assert "Q4_K" in {tensor.tensor_type.name for tensor in open_gguf(export.folder / "model-q4_k_m.gguf").tensors}


def test_replies_that_are_far_off_only_on_images_fail_the_check():
    tuned, noise = torch.randn(2, 3, 20, generator=torch.Generator().manual_seed(0))

    def judge(text_error, image_error):
        found = tuned + torch.tensor([text_error, image_error, image_error])[:, None] * noise
        return judge_replies([dict(enumerate(row.tolist())) for row in found], tuned, None)

    assert "tells apart" in judge(0.3, 0.4)
    with pytest.raises(RunError, match="computes other image features"):
        judge(0.01, 0.4)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """An adapter that changes the tower too, with a system turn, a prompt and a budget; and its export."""
    folder = tmp_path_factory.mktemp("qwen")
    # llama.cpp needs a layer after those that DeepStack adds to.
    model = save_convertible(save_tiny_qwen3_vl, folder / "model", qwen_vocabulary(), num_hidden_layers=3)
    rows = [{"image": str(draw(folder / "0.png", 0)), "answer": "red"}, {"question": "Say hi.", "answer": "Hi!"}]
    flags = {"system": SYSTEM, "prompt": PROMPT, "max_image_tokens": 32, "train_vision": True, "lr": 0.03}
    flags |= {"max_steps": 2, "plain": True, "precision": "fp32", "accelerator": "cpu"}
    trained = vf.train(model=model, dataset=rows, output_dir=folder / "run", **flags)
    return SavedRun.open(trained, {}), vf.export(trained, folder / "gguf", format="gguf")


@pytest.fixture(scope="module")
def log_probs(qwen):
    """The tuned model's, and the base model's."""
    model = open_network(qwen[0]).model
    with model.disable_adapter():
        base = next_token_log_probs(model, qwen[0])
    return next_token_log_probs(model, qwen[0]), base


def test_llama_server_gets_the_tuned_weights_and_the_runs_prompt_and_budget(qwen, tmp_path):
    run, export = qwen
    assert export.precision == "f16"
    assert {path.name for path in export.folder.iterdir()} == {
        FILE_LIST,
        "README.md",
        "model-f16.gguf",
        "mmproj-model-f16.gguf",
    }
    text, images = map(float, re.search(r"by (\S+) on text and (\S+) on images", export.notes[0]).groups())
    assert text < 0.01
    assert images < 0.1
    assert export.compared_rows == 2
    assert not [row for row in export.differing_rows if row.endswith("row 2")]  # the first has an image to rescale

    image = draw(tmp_path / "1.png", 1)
    with chat(printed_command(export.notes[-1])) as ask:
        found = ask(image, max_tokens=1)["usage"]["prompt_tokens"]
    row = Row("", (Turn.of("user", inspect_image(image), PROMPT),)).with_system(SYSTEM)
    assert found == len(run.encoder.encode_prompt(row))


def test_the_page_on_checking_a_deployment_runs(qwen, tmp_path, monkeypatch):
    run, page = qwen[0], (ROOT / "docs/deployment.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/mine").symlink_to(run.folder.path)
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"question": "Say hi.", "answer": "Hi!"}])
    export, compare = (line.split() for line in re.findall(r"^python -m vlm_finetune (.*)$", page, re.MULTILINE))
    assert run_here(*export, "--check-rows", 0) == 0
    with serving(local_command(run, tmp_path / "small").for_one_request(100)) as server:
        monkeypatch.setenv("OPENAI_API_KEY", server.key)
        url = f"http://127.0.0.1:{server.port}/v1"
        assert run_here(*compare[:-1], url, "--dataset", rows, "--max-new-tokens", 3) == 0
    comparison = json.loads((tmp_path / "comparison.json").read_text())
    assert (len(comparison["answers"]), comparison["changed"]) == (1, [])


def changed(qwen, *words):
    """The printed command. Of a flag that is given twice, the last counts."""
    command = printed_command(qwen[1].notes[-1])
    return replace(command, words=[*command.words, *map(str, words)])


def test_check_finds_a_projector_that_ignores_the_image(qwen, log_probs, tmp_path):
    blind = shutil.copy(qwen[1].folder / "mmproj-model-f16.gguf", tmp_path)
    for tensor in open_gguf(blind, "r+").tensors:
        if "patch_embd" in tensor.name:
            tensor.data[...] = 0
    with pytest.raises(RunError, match="same reply to two different images"):
        check_in_server(changed(qwen, "--mmproj", blind), qwen[0], *log_probs)


def test_check_finds_image_features_that_are_wrong(qwen, log_probs, tmp_path):
    """The replies still change with the image, which is all that a projector of another model would show too."""
    wrong = shutil.copy(qwen[1].folder / "mmproj-model-f16.gguf", tmp_path)
    for tensor in open_gguf(wrong, "r+").tensors:
        if "patch_embd.weight" in tensor.name:
            tensor.data[...] *= -1
    with pytest.raises(RunError, match="does not see images as the tuned model does"):
        check_in_server(changed(qwen, "--mmproj", wrong), qwen[0], *log_probs)


def test_replies_must_be_nearer_to_the_tuned_model_than_to_the_base(capsys):
    """The adapter is small beside the spread of the log-probabilities, as most are."""
    base, adapter, noise = torch.randn(3, 3, 20, generator=torch.Generator().manual_seed(0))
    tuned = base + 0.05 * adapter

    def judge(found):
        return judge_replies([dict(enumerate(row.tolist())) for row in found], tuned, base)

    assert "from the base model's" in judge(tuned + 0.002 * noise)
    assert not capsys.readouterr().err
    with pytest.raises(RunError, match="replies as the base model does"):
        judge(base + 0.002 * noise)
    judge(base + 0.1 * noise)
    assert "no nearer to the tuned model" in capsys.readouterr().err


def test_check_finds_other_weights_and_another_budget(qwen, log_probs, capsys):
    with pytest.raises(RunError, match="log-probabilities that are"):
        check_in_server(changed(qwen, "--image-max-tokens", 64), qwen[0], log_probs[1], None)
    assert "A prompt with an image of 2400x800 has" in capsys.readouterr().err


def test_check_finds_another_template(qwen, log_probs):
    children = set(psutil.Process().children())
    with pytest.raises(RunError, match="makes the prompt"):
        check_in_server(changed(qwen, "--chat-template", real_template("qwen3_vl")), qwen[0], *log_probs)
    assert set(psutil.Process().children()) <= children


def test_check_finds_a_server_that_does_not_stop_or_load(qwen, log_probs, tmp_path):
    with pytest.raises(RunError, match="does not end an answer"):
        check_in_server(changed(qwen, "--ignore-eos"), qwen[0], *log_probs)
    (tmp_path / "cut.gguf").write_bytes(b"GGUF")
    with pytest.raises(RunError, match=r"could not run the export \(exit status 1\)"):
        check_in_server(changed(qwen, "--model", tmp_path / "cut.gguf"), qwen[0], *log_probs)


def test_a_servers_last_words_are_passed_on():
    """With a stand-in, since llama-server may exit before its own thread has written its log."""
    command = Command([sys.executable, "-c", "print('loading', flush=True); raise SystemExit('failed to load model')"])
    with (
        pytest.raises(RunError, match=r"exit status 1.*It said:\n  loading\n  failed to load model$"),
        serving(command),
    ):
        pytest.fail("It has not loaded.")
