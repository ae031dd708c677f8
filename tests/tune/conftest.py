import pytest

from tests.support.data import draw, write_jsonl


@pytest.fixture(scope="session")
def classes(tmp_path_factory):
    """Ten images in two classes, in a folder whose name is markup."""
    folder = tmp_path_factory.mktemp("classes") / "<img src=x onerror=alert(1)>"
    rows = [
        {
            "image": draw(folder / f"{seed}.png", seed).name,
            "question": "What is it?",
            "answer": ("red", "blue")[seed % 2],
        }
        for seed in range(10)
    ]
    return write_jsonl(folder / "rows.jsonl", rows)


@pytest.fixture(scope="session")
def keywords(tiny_model, classes):
    return {"model": tiny_model, "dataset": classes, "accelerator": "cpu", "precision": "fp32", "gbs": 4}
