"""The tutorial's commands, as they stand on the page, on a tiny model.

`pip install` is left out, and the server takes a free port in place of 8000.
"""

import re
import shlex

from transformers import pipeline

from tests.support.data import draw, read_jsonl
from tests.support.runs import ROOT, column, run_here
from vlm_finetune import Server, Settings

PAGE = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8").replace("\\\n", " ")
AILMENTS = ("healthy", "mildew", "rust")


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)


def test_from_photos_to_an_export_that_answers(tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    # A random model's 512 tokens are full of near ties, so the commands' answers are the same only in fp32.
    monkeypatch.setattr("vlm_finetune.models.precision.bf16_is_fast", lambda device: False)
    (default_model := tmp_path / Settings().model.name).parent.mkdir()
    default_model.symlink_to(tiny_model)  # a folder comes before the Hub id of the same name
    for seed in range(15):
        draw(tmp_path / "photos" / AILMENTS[seed % 3] / f"{seed:03}.jpg", seed)
    draw(tmp_path / "new/leaf.jpg", 15)

    typed = [shlex.split(line) for block in blocks("bash") for line in block.splitlines()]
    ours = [words[3:] for words in typed if words[:3] == ["python", "-m", "vlm_finetune"]]
    assert [words[:2] for words in typed if words[3:] not in ours] == [["pip", "install"]]
    _, served = ours.pop([words[0] for words in ours].index("serve"))
    printed = []
    for words in ours:
        assert run_here(*words) == 0, words
        printed.append(capsys.readouterr().out)

    run = tmp_path / "runs/leaves"
    assert "mildew" in (tmp_path / "check.html").read_text(encoding="utf-8")
    assert len(losses := column(run, "val_loss")) == 6
    assert losses[-1] < losses[0]
    assert "Exact match" in (run / "evaluation.html").read_text(encoding="utf-8")
    (line,) = read_jsonl(tmp_path / "predictions.jsonl")
    assert line["image"] == "leaf.jpg"
    assert line["prediction"] in next(out for words, out in zip(ours, printed, strict=True) if "--image" in words)

    with Server(served, port=0) as server:
        exec(blocks("python")[0].replace("http://127.0.0.1:8000", server.url), request := {})
    assert capsys.readouterr().out == line["prediction"] + "\n"

    request["messages"][0]["content"].append({"type": "text", "text": "What ails this leaf?"})
    (reply,) = pipeline("image-text-to-text", "merged", device="cpu")(
        text=request["messages"], max_new_tokens=8, return_full_text=False, skip_special_tokens=False
    )
    assert (start := reply["generated_text"].strip())
    assert line["prediction"].startswith(start)
