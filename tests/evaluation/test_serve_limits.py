"""`serve`: no request stalls the others, and nothing is served to those who should not have it."""

import base64
import json
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from struct import pack
from types import SimpleNamespace

import openai
import psutil
import pytest
from PIL import Image

import vlm_finetune as vf
from tests.support.clients import asker, client, connect, health, image, post, text, until, user, video
from tests.support.clips import write_clip
from tests.support.data import draw
from tests.support.runs import environment, run_here
from vlm_finetune.commands.serve import app, limits, preparation
from vlm_finetune.commands.serve.chat_request import in_training_order, trained_with_images_first
from vlm_finetune.commands.serve.models import Catalogue
from vlm_finetune.commands.serve.replies import Refusal
from vlm_finetune.commands.serve.worker import Worker, WorkerEnded
from vlm_finetune.data.row import BadRow, ImageReference, Row, Tools, Turn
from vlm_finetune.runs.answerer import RunAnswerer
from vlm_finetune.runs.saved_run import SavedRun

pytestmark = pytest.mark.slow

FLAGS = {"max_new_tokens": 4, "confidence": True, "prompt": "What is it?"}


@pytest.fixture(scope="module")
def server(trained):
    with vf.Server(trained, port=0, **FLAGS) as started:
        yield started


@pytest.fixture(scope="module")
def ask(server):
    return asker(server)


def sent(content, kind="image/png", fragment=""):
    return image(url=f"data:{kind};base64,{base64.b64encode(content).decode()}{fragment}")


def png_header(width, height):
    """A PNG without pixels. Only a server that decodes it would call it damaged."""
    chunks = [b"IHDR" + pack(">2I5B", width, height, 8, 2, 0, 0, 0), b"IDAT"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(pack(">I", len(c) - 4) + c + pack(">I", zlib.crc32(c)) for c in chunks)


def pdf(pages=1):
    first, *others = (Image.new("RGB", (40, 30), (number % 256, 0, 0)) for number in range(pages))
    first.save(file := BytesIO(), "PDF", save_all=True, append_images=others)
    return file.getvalue()


def endless_pdf():
    """Its page is filled by a shading whose program runs for each pixel, a hundred thousand times over."""
    program = "{ " + "sin 90 mul " * 2000 + "pop }"
    drawing = "/S sh " * 100_000
    objects = [
        "<</Type/Catalog/Pages 2 0 R>>",
        "<</Type/Pages/Kids[3 0 R]/Count 1>>",
        "<</Type/Page/Parent 2 0 R/MediaBox[0 0 99 99]/Contents 4 0 R/Resources<</Shading<</S 5 0 R>>>>>>",
        f"<</Length {len(drawing)}>>stream\n{drawing}\nendstream",
        "<</ShadingType 1/ColorSpace/DeviceGray/Matrix[99 0 0 99 0 0]/Function 6 0 R>>",
        f"<</FunctionType 4/Domain[0 1 0 1]/Range[0 1]/Length {len(program)}>>stream\n{program}\nendstream",
    ]
    body = "".join(f"{number} 0 obj\n{each}\nendobj\n" for number, each in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer\n<</Root 1 0 R>>\n%%EOF\n".encode()


@pytest.fixture
def drawing(monkeypatch):
    """The ids of the processes that were asked to decode an image or to draw a page, in order."""
    ids, call = [], Worker.call

    def noted(worker, seconds, function, *arguments):
        if function.__name__ in ("load_picture", "load_frames"):
            ids.append(vars(worker)["_process"].pid)
        return call(worker, seconds, function, *arguments)

    monkeypatch.setattr(Worker, "call", noted)
    return ids


def test_a_slow_page_blocks_nobody_and_is_killed_when_its_client_leaves(server, ask, drawing, monkeypatch):
    for limit in ("PAGE_SECONDS", "MEDIA_SECONDS"):
        monkeypatch.setattr(limits, limit, 600)
    connection = post(server, json.dumps({"messages": user(sent(endless_pdf(), "application/pdf"))}))
    until(lambda: drawing)
    assert ask(messages=user(sent(pdf(), "application/pdf"))).usage.prompt_tokens > 0
    assert text(ask())
    assert psutil.pid_exists(drawing[0])
    assert health(server)["requests"] == 1
    connection.close()
    until(lambda: health(server)["requests"] == 0 and not psutil.pid_exists(drawing[0]))


def test_a_slow_page_is_stopped_at_the_limit(ask, drawing, monkeypatch):
    monkeypatch.setattr(limits, "PAGE_SECONDS", 2)
    with pytest.raises(openai.BadRequestError, match="a page took over the limit of 2 seconds"):
        ask(messages=user(sent(endless_pdf(), "application/pdf")))
    assert not any(map(psutil.pid_exists, drawing))
    monkeypatch.undo()
    assert ask(messages=user(sent(pdf(2), "application/pdf"))).usage.prompt_tokens > 0


def test_a_worker_that_crashes_is_replaced():
    (worker := Worker()).start()
    with pytest.raises(WorkerEnded):
        worker.call(60, signal.raise_signal, signal.SIGKILL)
    worker.start()
    assert worker.call(60, print, "a library's own output") is None
    worker.close()


TOOL = {"type": "function", "function": {"name": "f"}}


def held_to(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        *(
            ({"messages": user(sent(png_header(side, side)))}, "an image over the limit of 80,000,000 pixels")
            for side in (9000, 12_500, 20_000)  # over the server's limit, over that of datasets, and over Pillow's
        ),
        ({"messages": user(*[sent(png_header(8000, 6000))] * 6)}, "limit of 250,000,000 pixels in all"),
        ({"messages": user(sent(pdf(33), "application/pdf"))}, "a document of 33 pages, and the limit is 32"),
        ({"messages": user(*[sent(pdf(32), "application/pdf")] * 17)}, "limit of 512 in all"),
        ({"messages": user(sent(pdf(), "application/pdf", "#page=2"))}, "and the file that was sent has 1 page"),
        ({"messages": user(sent(pdf()[:-40], "application/pdf"))}, "the PDF that was sent is damaged"),
        ({"messages": user("a") * 1001}, "1,001 messages, and the limit is 1,000"),
        ({"messages": user(*"a" * 10_001)}, "10,001 content parts"),
        ({"tools": [TOOL | {"function": {"name": "f" * 10**6}}]}, "characters of tools"),
        ({"tools": [TOOL]}, "the chat template of the model has no place for tools"),
        (held_to({"const": "a" * 10**5}), "characters of schema"),
        (held_to({"$ref": "#"}), "schema"),
        (held_to({"type": "object", "properties": {f"p{n}": {"type": "string"} for n in range(1000)}}), "schema"),
        ({"messages": user("Hi<end_of_utterance>")}, "<end_of_utterance>, which ends a turn"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_is_a_sentence_without_a_path_and_decodes_nothing(ask, drawing, caplog, given, message):
    with pytest.raises(openai.BadRequestError, match=message) as refused:
        ask(**given)
    assert re.fullmatch(r"[A-Z][^/]*\.", refused.value.body["message"])
    assert drawing == []
    assert [record for record in caplog.records if record.levelname == "ERROR"] == []


def test_no_error_shows_a_path():
    error = BadRow("the model runs/a/model lacks '/home/me/x.json' (see https://host/a/b and #/defs/x)")
    expected = "the model lacks 'a local file' (see https://host/a/b and #/defs/x)."
    assert Refusal.of(error, ["runs/a/model", "model"]).message == f"Cannot answer the request: {expected}"


def test_a_phone_photo_is_answered(ask):
    Image.new("RGB", (8064, 6048), "red").save(photo := BytesIO(), "JPEG")
    small = Image.new("RGB", (80, 60), Image.open(photo).getpixel((0, 0)))
    small.save(thumbnail := BytesIO(), "PNG")
    large, same = (ask(messages=user(sent(each.getvalue()))).choices[0] for each in (photo, thumbnail))
    assert large.confidence == pytest.approx(same.confidence, rel=1e-4, abs=0)


def test_the_stock_path_and_the_fast_one_resize_outside_the_model_thread(trained, ask, drawing, tmp_path, monkeypatch):
    path = draw(tmp_path / "a.png", 5)
    write_clip(clip := tmp_path / "clip.mp4", frames=2)
    predictor = vf.Predictor(trained, **FLAGS)
    expected, processor = predictor(image=path), type(SavedRun.open(trained, {}).spec.processor.image_processor)
    threads, preprocess = set(), processor.preprocess

    def noted(*given, **options):
        threads.add(threading.current_thread().name.partition("_")[0])
        return preprocess(*given, **options)

    monkeypatch.setattr(preparation, "SHARED_BATCH_PIXELS", 1000)
    with vf.Server(trained, port=0, plain=True, max_megapixels=0.004, **FLAGS) as plain:
        monkeypatch.setattr(processor, "preprocess", noted)
        with pytest.raises(openai.BadRequestError, match="4,000 pixels in all"):  # each frame counts
            asker(plain)(messages=user(video(clip)))
        with ThreadPoolExecutor(3) as clients:
            replies = list(clients.map(lambda one: one(messages=user(image(path))), [asker(plain), asker(plain), ask]))
    found = [reply.choices[0].confidence for reply in replies]
    assert found == pytest.approx([expected.confidence] * 3, rel=1e-4, abs=0)
    assert (threads, len(drawing)) == ({"prepare"}, 3)


@pytest.mark.parametrize("before", [b"", b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"], ids=["new", "used"])
@pytest.mark.parametrize("half", [b"", b"POST /v1/chat/completions HTTP/1.1\r\nHo"], ids=["idle", "half"])
def test_a_connection_without_a_request_is_closed(server, monkeypatch, before, half):
    monkeypatch.setattr(app, "IDLE_SECONDS" if before else "HEADER_SECONDS", 0.2)
    with socket.create_connection(("127.0.0.1", connect(server).port), timeout=20) as connection:
        connection.sendall(before + half)
        received = connection.makefile("rb").read()
    assert received.startswith(b"HTTP/1.1 200") == bool(before)


def test_a_slow_request_keeps_its_connection(server, monkeypatch):
    monkeypatch.setattr(app, "HEADER_SECONDS", 1)
    body = json.dumps({"messages": user("Hi")}).encode()
    connection = post(server, body[:9], **{"Content-Length": str(len(body))})
    time.sleep(1.2)
    connection.send(body[9:])
    assert connection.getresponse().status == 200


STUCK_MODEL = """
import sys, time
from vlm_finetune.commands.cli.main import main
from vlm_finetune.engine.generation.generator import Generator
from vlm_finetune.commands.serve import server

server.GRACE_SECONDS, server._EXIT_SECONDS = 0, 3
Generator.advance = lambda _: print("stuck", flush=True) or time.sleep(3600)
sys.exit(main(["serve", sys.argv[1], "--port", "0", "--plain"]))
"""


def test_sigterm_ends_a_server_whose_model_and_decoder_are_stuck(trained):
    words = [sys.executable, "-c", STUCK_MODEL, trained]
    with subprocess.Popen(words, env=environment(), stdout=subprocess.PIPE, text=True) as process:
        try:
            server = SimpleNamespace(url=re.search(r"http://127\.0\.0\.1:\d+", process.stdout.readline())[0])
            requests = [user("Hi"), user(sent(endless_pdf(), "application/pdf"), "Hi")]
            waiting = [post(server, json.dumps({"messages": messages})) for messages in requests]
            assert process.stdout.readline() == "stuck\n"
            until(psutil.Process(process.pid).children)
            (worker,) = psutil.Process(process.pid).children()
            process.send_signal(signal.SIGTERM)
            assert process.wait(timeout=120) == 0
            assert [connection.getresponse().status for connection in waiting] == [503, 503]
            until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
        finally:
            process.kill()


def test_beyond_loopback_the_server_does_not_start_without_a_key(trained, capsys):
    assert run_here("serve", trained, "--host", "0.0.0.0", "--port", 0) == 2
    assert "Set VLM_FINETUNE_API_KEY or pass --api-key" in capsys.readouterr().err


@pytest.mark.parametrize("path", ["/", "/health", "/v1/models"])
def test_without_a_key_only_local_host_names_are_served(server, path):
    local = ["localhost", "LOCALHOST.:80", "127.0.0.1:8000", "[::1]:8000"]
    others = ["site.example", "localhost.site.example", "127.0.0.1.site.example:80", "[", ""]
    for host in local + others:
        (connection := connect(server)).request("GET", path, headers={"Host": host})
        assert connection.getresponse().status == (200 if host in local else 403), host


def test_a_page_of_another_site_cannot_post_without_the_json_type(server):
    body = json.dumps({"messages": user("Hi")})
    for headers in ({"Content-Type": "text/plain"}, {"Origin": "http://site.example"}):
        assert post(server, body, **headers).getresponse().status == 415
    assert post(server, body, **{"Content-Type": "Application/JSON; charset=utf-8"}).getresponse().status == 200


def test_no_name_for_the_base_model_gives_the_tuned_one(server, ask, tiny_model):
    for name in ("Base", " BASE ", "base_model", "openai/base", str(tiny_model), f"org/{tiny_model.name.upper()}@main"):
        assert ask(model=name).model == "base", name
    assert [ask(model=name).model for name in ("run", "gpt-4o", "")] == ["run"] * 3
    assert "/" not in json.dumps([health(server), client(server).models.list().model_dump()])


def test_names_without_a_base_model_or_with_a_run_that_is_called_like_it(trained, tmp_path):
    def catalogue(name, offers_base=True, **flags):
        shutil.copytree(trained, tmp_path / name, ignore=shutil.ignore_patterns("checkpoints"))
        run = SavedRun.open(tmp_path / name, flags)
        return Catalogue(RunAnswerer(run), offers_base)

    without = catalogue("baseline", False, model="/cache/models--org--Smol-1B/snapshots/ab12")
    assert without.find("baseline") is without.tuned
    for name in ("base", "org/Smol-1B"):
        with pytest.raises(Refusal) as refused:
            without.find(name)
        assert refused.value.status == 404
    alike = catalogue("smol", model="smol")
    assert (alike.find("tuned"), alike.find("base")) == (alike.tuned, alike.base)
    with pytest.raises(Refusal) as refused:
        alike.find("smol")
    assert "could mean the run or its base model" in refused.value.message


def test_only_a_turn_in_the_opposite_order_is_reordered():
    a, b, tools = ImageReference("a"), ImageReference("b"), Tools("[]")

    def reordered(images_first, *parts):
        return in_training_order(Row("", (Turn.of("user", *parts),)), images_first).turns[0]

    assert reordered(True, "Q", a, b, tools) == reordered(True, a, b, "Q", tools) == Turn.of("user", a, b, "Q", tools)
    assert reordered(False, a, "Q") == reordered(None, "Q", a) == Turn.of("user", "Q", a)
    assert reordered(True, "First", a, "second", b) == Turn.of("user", "First", a, "second", b)


def test_the_order_of_a_run_that_did_not_record_it_is_read_from_its_dataset(trained, dataset, tmp_path, capsys):
    shutil.copytree(trained, old := tmp_path / "old", ignore=shutil.ignore_patterns("checkpoints"))
    sources = json.loads((old / "sources.json").read_text())
    (old / "sources.json").write_text(json.dumps(sources | {"layouts": ["messages"]}))
    assert trained_with_images_first(SavedRun.open(old, {})) is None
    del sources["layouts"], sources["images_first"]
    (old / "sources.json").write_text(json.dumps(sources))
    run = SavedRun.open(old, {})
    assert trained_with_images_first(run) is True
    run.settings.data.dataset = str(tmp_path / "gone.jsonl")
    assert trained_with_images_first(run) is None
    assert "Requests keep their order" in " ".join(capsys.readouterr().err.split())
