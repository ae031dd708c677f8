"""Times each command and its Python function on a small and a large input, beside the nearest peer.

Each row of the dataset needs one image and an answer. Every run starts from an empty cache.
"""

import argparse
import base64
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import vlm_finetune as vf
from benchmarks.job import RATE, Job, Options, add_options
from benchmarks.measuring import SAME_ALLOCATOR, show
from benchmarks.watching import Watched, watch
from vlm_finetune.commands.export.gguf.exporter import local_command
from vlm_finetune.commands.export.gguf.server import Command, Server, serving
from vlm_finetune.data.row import Row
from vlm_finetune.engine.generation.generator import greedy_options
from vlm_finetune.runs.saved_run import SavedRun

COLUMNS = ("Command", "Rows", "Seconds", "As a function", "Longest silence", "Peer", "Its seconds", "Speed-up")
ANSWER_TOKENS, BATCH, EPOCHS = 32, 16, 3
Line = list[str]


class Bench:
    """Runs the cases. They share one folder, and one run that was trained on the large input."""

    def __init__(self, job: Job, small: int, large: int, many: int, times_functions: bool) -> None:
        self.job, self._times_functions = job, times_functions
        self.small, self.large, self.many = (min(size, len(job.rows)) for size in (small, large, many))

    def check(self) -> Iterator[Line]:
        for size in (self.small, self.many):
            job = self._part(size)
            ours = self._command("check", *job.options.flags(), f"--cache-dir={self._new()}")
            peer = self._peer("stock_side", job, task="count_tokens")
            yield _line("`check`", size, ours, None, "The processor on each row", peer)

    def train(self, name: str = "LoRA", **method: Any) -> Iterator[Line]:
        for size in (self.small, self.large):
            job = self._part(size, **method)
            ours = self._command("train", *job.options.flags(), *_flags(self._training()))
            keywords = {name: value for name, value in vars(job.options).items() if value}
            function = self._function(partial(vf.train, **keywords, **self._training()))
            peer = self._peer("trl_side", job, workers=0, liger=False)
            yield _line(f"`train`, {name}", size, ours, function, "TRL", peer)

    def time_left(self) -> Iterator[Line]:
        _, watched = self._trained
        error = watched.time_left_error(1 / EPOCHS)
        verdict = "too short to judge the time left" if error is None else f"time left off by {error:.0%} at most"
        yield _line(f"`train`, {EPOCHS} epochs: {verdict}", self.large, watched, None, "", None)

    def evaluate(self) -> Iterator[Line]:
        for size in (self.small, self.large):
            job = self._part(size, unseen=True)
            ours = self._command("evaluate", self._run, *_flags(self._answering(job, "evaluation.json")))
            function = self._function(partial(vf.evaluate, self._run, **self._answering(job, "evaluation.json")))
            yield _line("`evaluate`", size, ours, function, "`generate`", self._generate(job, "base", "tuned"))

    def predict(self) -> Iterator[Line]:
        job = self._part(1, unseen=True)
        question, image = job.rows[0].question, job.rows[0].images[0].path
        ours = self._command("predict", self._run, *_flags({"prompt": question, "image": image, **self._limits()}))
        function = self._function(lambda: vf.Predictor(self._run, **self._limits())(question, image))
        yield _line("`predict`", 1, ours, function, "`generate`", self._generate(job, "tuned"))
        job = self._part(self.many, unseen=True)
        ours = self._command("predict", self._run, *_flags(self._answering(job, "answers.jsonl")))
        yield _line("`predict`", self.many, ours, None, "`generate`", self._generate(job, "tuned"))

    def serve(self) -> Iterator[Line]:
        """Time the requests alone, each with a new image, after one request that warms the server up."""
        folder, rows = self._new() / "gguf", self.job.rows[::-1]
        self._command("export", self._run, "--format=gguf", "--check-rows=0", f"--output={folder}")
        theirs = local_command(SavedRun.open(self._run, {}), folder)
        for clients, size in ((1, self.small), (32, self.large)):
            slots = ["--parallel", str(min(clients, BATCH)), "--ctx-size", str(1024 * min(clients, BATCH))]
            threads = ["--threads", os.environ["OMP_NUM_THREADS"]] if "OMP_NUM_THREADS" in os.environ else []
            seconds = []
            for start in (self._our_server(), serving(Command([*theirs.words, *slots, *threads], theirs.variables))):
                with start as server, ThreadPoolExecutor(clients) as pool:
                    _ask(server, rows[-1])
                    started = time.perf_counter()
                    list(pool.map(partial(_ask, server), rows[:size]))
                    seconds.append(time.perf_counter() - started)
            cells = [f"{seconds[0]:.1f}", "", "", "llama-server", f"{seconds[1]:.1f}"]
            yield [f"`serve`, {clients} at a time", str(size), *cells, f"{seconds[1] / seconds[0]:.2f}x"]

    def export(self) -> Iterator[Line]:
        peer = self._peer("stock_side", self._part(1), task="merge", adapter=str(Path(self._run, "adapter")))
        for rows in (0, self.small):
            ours = self._command("export", self._run, f"--check-rows={rows}", f"--output={self._new()}")
            function = self._function(partial(vf.export, self._run, self._new(), check_rows=rows))
            yield _line("`export`, with its checks", rows, ours, function, "PEFT, with none", peer)

    @cached_property
    def _trained(self) -> tuple[vf.Run, Watched]:
        places = self._training()
        watched = self._command("train", *self._part(self.large, epochs=EPOCHS).options.flags(), *_flags(places))
        return vf.Run(places["output_dir"]), watched

    @property
    def _run(self) -> str:
        return os.fspath(self._trained[0])

    def _part(self, size: int, unseen: bool = False, **changes: Any) -> Job:
        """Return the job of one epoch on the first `size` rows, or with `unseen` on the last ones."""
        folder = self._new()
        rows = self.job.write_rows(self.job.rows[-size:] if unseen else self.job.rows[:size], folder / "rows.jsonl")
        changes = {"dataset": str(rows), "split": "train", "prompt": None, "epochs": 1} | changes
        return Job(replace(self.job.options, **changes), folder / "job")

    def _new(self) -> Path:
        return Path(mkdtemp(dir=self.job.folder))

    def _training(self) -> dict[str, Any]:
        return {"lr": RATE, "output_dir": str(self._new()), "cache_dir": str(self._new()), "disable_ckpt": True}

    def _limits(self) -> dict[str, Any]:
        return {"max_new_tokens": ANSWER_TOKENS, "batch_size": BATCH, "cache_dir": str(self._new())}

    def _answering(self, job: Job, file_name: str) -> dict[str, Any]:
        return {"dataset": job.options.dataset, "output": str(self._new() / file_name), **self._limits()}

    def _command(self, *words: str) -> Watched:
        return watch(["-m", "vlm_finetune", *words])

    def _function(self, call: Callable[[], object]) -> float | None:
        """Return the seconds of a call in this process, which has imported the libraries already."""
        if not self._times_functions:
            return None
        started = time.perf_counter()
        with redirect_stdout(sys.stderr):
            call()
        return time.perf_counter() - started

    def _peer(self, script: str, job: Job, **more: Any) -> Watched:
        folder = self._new()
        (folder / "job.json").write_text(json.dumps(job.for_trl | more))
        return watch([str(Path(__file__).with_name(f"{script}.py")), str(folder / "job.json"), str(folder / "out")])

    def _generate(self, job: Job, *models: str) -> Watched:
        options = greedy_options(job.encoder, False) | {"max_new_tokens": ANSWER_TOKENS}
        adapter = str(Path(self._run, "adapter"))
        return self._peer("generate_side", job, adapter=adapter, options=options, batch=BATCH, models=models)

    @contextmanager
    def _our_server(self) -> Iterator[Server]:
        with socket.create_server(("127.0.0.1", 0)) as free:
            server = Server(free.getsockname()[1], "key")
        words = ["-m", "vlm_finetune", "serve", self._run, f"--port={server.port}", f"--batch-size={BATCH}"]
        process = subprocess.Popen([sys.executable, *words], stdout=sys.stderr, env=os.environ | SAME_ALLOCATOR)
        try:
            while process.poll() is None:
                with suppress(OSError):
                    server.ask("/health")
                    break
                time.sleep(0.1)
            yield server
        finally:
            process.terminate()
            process.wait()


def _flags(keywords: dict[str, Any]) -> list[str]:
    return [f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}") for name, value in keywords.items()]


def _ask(server: Server, row: Row) -> None:
    url = "data:image/jpeg;base64," + base64.b64encode(Path(row.images[0].path).read_bytes()).decode()
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": row.question}]
    request = {"model": "tuned", "messages": [{"role": "user", "content": parts}], "max_tokens": ANSWER_TOKENS}
    server.ask("/v1/chat/completions", request)


def _line(name: str, rows: int, ours: Watched, function: float | None, peer_name: str, peer: Watched | None) -> Line:
    cells = [f"{ours.seconds:.1f}", "" if function is None else f"{function:.1f}", f"{ours.longest_silence:.1f}"]
    theirs = [f"{peer.seconds:.1f}", f"{peer.seconds / ours.seconds:.2f}x"] if peer else ["", ""]
    return [name, f"{rows:,}", *cells, peer_name, *theirs]


CASES: dict[str, Callable[[Bench], Iterator[Line]]] = {
    "check": Bench.check,
    "train": Bench.train,
    "train-vision": lambda bench: bench.train("`--train-vision`", train_vision=True),
    "qlora": lambda bench: bench.train("`--use-4bit`", use_4bit=True),
    "full": lambda bench: bench.train("`--full`", full=True),
    "time-left": Bench.time_left,
    "evaluate": Bench.evaluate,
    "predict": Bench.predict,
    "serve": Bench.serve,
    "export": Bench.export,
}


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--small", type=int, default=4, help="The rows of the small input")
    parser.add_argument("--large", type=int, default=48, help="The rows of the large input")
    parser.add_argument("--many", type=int, default=1000, help="The rows of the large input of check and predict")
    parser.add_argument("--no-functions", action="store_true", help="Time only the commands")
    arguments = parser.parse_args(words)
    with TemporaryDirectory() as folder:
        job = Job(Options.of(arguments, arguments.precision[0]), Path(folder) / "job")
        bench = Bench(job, arguments.small, arguments.large, arguments.many, not arguments.no_functions)
        show(job.options.model, job, COLUMNS, (line for case in arguments.cases for line in CASES[case](bench)))


if __name__ == "__main__":
    main()
