"""Times the scan and the image check: on a cold cache, then again, and then with 1% more rows.

python -m benchmarks.scan [--rows 10000 100000] [--chats] [--model MODEL]
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from pydoc_data.topics import topics

import psutil
from PIL import Image

ROWS_PER_IMAGE = 4
WORDS = "the a red small left right label parcel chart total date how many what where is of in on".split()  # noqa: SIM905
PROSE = [word for word in " ".join(topics.values()).split() if re.fullmatch(r"[\w(),.:;'-]+", word)]


def write_rows(folder: Path, numbers: range, are_chats: bool = False) -> Path:
    """Append rows about distinct JPEGs of 256 x 192 pixels to `rows.jsonl`, and return its path.

    The rows are in random order, so that those about one image are far apart.
    """
    rng = random.Random(numbers.start)
    (folder / "images").mkdir(parents=True, exist_ok=True)
    for number in numbers[::ROWS_PER_IMAGE]:
        image = Image.frombytes("RGB", (16, 12), rng.randbytes(576)).resize((256, 192))
        image.save(folder / f"images/{number}.jpg")
    with (folder / "rows.jsonl").open("a") as file:
        for number in rng.sample(numbers, len(numbers)):
            question, answer = (" ".join(rng.choices(WORDS, k=rng.randint(3, 30))) for _ in range(2))
            row = {"id": number, "conversations": chat(rng)} if are_chats else {"question": question, "answer": answer}
            image_name = f"images/{number - (number - numbers.start) % ROWS_PER_IMAGE}.jpg"
            file.write(json.dumps({"image": image_name} | row) + "\n")
    return folder / "rows.jsonl"


def chat(rng: random.Random) -> list[dict[str, str]]:
    """Return one to five questions with answers, in LLaVA's format. The words come from Python's own help texts."""
    turns: list[dict[str, str]] = []
    for role, most in [("human", 20), ("gpt", 100)] * rng.randint(1, 5):
        start = rng.randrange(len(PROSE) - most)
        text = " ".join(PROSE[start : start + rng.randint(3, most)])
        turns.append({"from": role, "value": text if turns else f"<image>\n{text}"})
    return turns


def prepare(model: str, dataset: str, cache: str) -> None:
    """Scan the dataset as a run does, and print the time as JSON. Imports and loading the processor are not timed."""
    from vlm_finetune import FinetuneDataModule, Settings

    settings = Settings()
    settings.model.name, settings.model.max_image_tokens = model, 64
    settings.data.dataset, settings.fast.cache_dir = dataset, cache
    data = FinetuneDataModule(settings)
    _ = data.encoder
    start, cpu = time.perf_counter(), sum(os.times()[:4])
    data.prepare_data()
    print(json.dumps({"wall": time.perf_counter() - start, "cpu": sum(os.times()[:4]) - cpu}))


def measure(model: str, dataset: Path, cache: Path) -> dict[str, float]:
    """Run `prepare` in a new process, and return its times and its peak memory in MB.

    `rss` is the main process's peak. `total` adds each worker's private memory, as the rest is shared.
    """
    command = [sys.executable, "-m", "benchmarks.scan", "--model", model, "--prepare", str(dataset), str(cache)]
    process = psutil.Popen(command, stdout=subprocess.PIPE)
    rss = total = workers = 0
    while process.poll() is None:
        with suppress(psutil.Error):
            main_rss, children = process.memory_info().rss, process.children()
            total = max(total, main_rss + sum(child.memory_full_info().uss for child in children))
            rss, workers = max(rss, main_rss), max(workers, len(children))
        time.sleep(0.5)
    if process.returncode:
        sys.exit(f"The scan of {dataset} failed.")
    return {**json.loads(process.stdout.read()), "rss": rss / 1e6, "total": total / 1e6, "workers": workers}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--chats", action="store_true", help="conversations, in place of one question a row")
    parser.add_argument("--prepare", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.prepare:
        return prepare(arguments.model, *arguments.prepare)
    print("| Rows | Run | Wall s | CPU s | Workers | Main process MB | With workers MB |\n" + "| --- " * 7 + "|")
    for rows in arguments.rows:
        with tempfile.TemporaryDirectory() as folder:
            dataset = write_rows(Path(folder), range(rows), arguments.chats)
            for run in ("first", "second", "appended"):
                if run == "appended":
                    write_rows(Path(folder), range(rows, rows + rows // 100), arguments.chats)
                found = measure(arguments.model, dataset, Path(folder) / "cache")
                cells = "{wall:.1f} | {cpu:.1f} | {workers} | {rss:,.0f} | {total:,.0f}".format(**found)
                print(f"| {rows:,} | {run} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
