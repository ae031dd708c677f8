import re

import pytest

from tests.support.runs import ROOT, environment

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")

NOTEBOOK = ROOT / "docs/examples/finetune.ipynb"
# Before any library but torch is imported. Those that come in later choose their own loggers' levels.
BEFORE = "from tests.support.global_state import global_state\nbefore = global_state() | {'levels': None}"
AFTER = """after = global_state()
changed = {name: (was, after[name]) for name, was in before.items() if was is not None and was != after[name]}
assert not changed, changed"""


def tagged(notebook, tag):
    return next(cell for cell in notebook.cells if tag in cell.metadata.get("tags", ()))


def test_it_stores_no_output_and_installs_this_clone():
    notebook = nbformat.read(NOTEBOOK, 4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)
    source = re.match(r'SOURCE = "(.*?)"', tagged(notebook, "install").source)[1]
    assert (NOTEBOOK.parent / source).resolve() == ROOT.resolve()


def test_it_runs_twice_in_one_kernel_and_leaves_no_trace(tiny_model, tmp_path):
    notebook = nbformat.read(NOTEBOOK, 4)
    notebook.cells.remove(tagged(notebook, "install"))
    tagged(notebook, "parameters").source += f"\nMODEL, IMAGES, EPOCHS = {str(tiny_model)!r}, 8, 1\n{BEFORE}"
    code = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    notebook.cells = [nbformat.v4.new_code_cell(source) for source in [*code, *code[1:], AFTER]]
    nbclient.NotebookClient(notebook, timeout=600).execute(cwd=tmp_path, env=environment())

    outputs = [output for cell in notebook.cells for output in cell.outputs]
    pages = [output.data.get("text/html", "") for output in outputs if "data" in output]
    # tqdm draws a widget if ipywidgets is installed, and else text.
    widgets = notebook.metadata.get("widgets", {}).get("application/vnd.jupyter.widget-state+json", {}).get("state", {})
    bars = [str(widget["state"].get("value")) for widget in widgets.values()]
    bars += ["".join(each.get("text", "") for each in cell.outputs) for cell in notebook.cells]
    assert sum(bool(re.search(r"3/3\s[\d:]+,\sloss", bar)) for bar in bars) == 2
    assert sum("<iframe" in page and "last_word" in page for page in pages) == 2
    complaints = "".join(output.text for output in outputs if output.get("name") == "stderr")
    assert all(line.startswith(("Warning: ", "  ")) for line in complaints.splitlines()), complaints
    assert len(list(tmp_path.glob("runs/*/merged/model.safetensors"))) == 2
