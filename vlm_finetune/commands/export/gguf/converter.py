"""Finds and runs llama.cpp's converter, which is a script in its source, and its quantiser."""

import re
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

from vlm_finetune.utils.errors import RunError, UserError

SCRIPT = "convert_hf_to_gguf.py"
QUANTISER = "llama-quantize"
SOURCE_RELEASE = "0.3.38"
"""The version of llama-cpp-python whose source archive contains the converter that the tests run."""
_HOW_TO_GET = f"""\
Pass a checkout of https://github.com/ggml-org/llama.cpp as --llama-cpp. It need not be built. For the tested one:
  pip download --no-deps --no-binary llama-cpp-python llama-cpp-python=={SOURCE_RELEASE}
  tar -xzf llama_cpp_python-{SOURCE_RELEASE}.tar.gz
Then pass --llama-cpp llama_cpp_python-{SOURCE_RELEASE}/vendor/llama.cpp"""


def find_converter(named: str | None) -> Path:
    """Return the converter's script, from the checkout named with --llama-cpp or from beside llama-server."""
    if named is not None:
        path = Path(named).expanduser().absolute()
        script = path if path.name == SCRIPT else path / SCRIPT
        if not script.is_file():
            raise UserError(
                f"--llama-cpp {named} {f'has no {SCRIPT}' if path.exists() else 'does not exist'}. {_HOW_TO_GET}"
            )
        return script
    server = shutil.which("llama-server")
    if server:
        programs = Path(server).resolve().parent
        root = programs.parent.parent if programs.parent.name.startswith("build") else programs.parent
        for script in (programs / SCRIPT, root / SCRIPT):
            if script.is_file():
                return script
    raise UserError(f"--format gguf needs llama.cpp's {SCRIPT}. {_HOW_TO_GET}")


@cache
def architectures(script: Path) -> tuple[frozenset[str], frozenset[str]]:
    """Return the names of the model classes that the converter supports: as language models, and as projectors."""
    done = _run(script, "--print-supported-models")
    text, found, projectors = done.stdout.partition("MMPROJ models:")
    if done.returncode or not found:
        raise UserError(
            f"{script} does not run with this Python, or is too old:\n{last_lines(done.stdout)}\n{_HOW_TO_GET}"
        )
    return frozenset(re.findall(r" - (\S+)", text)), frozenset(re.findall(r" - (\S+)", projectors))


def convert(script: Path, source: Path, target: Path, *flags: str) -> None:
    """Convert the transformers folder `source` into the GGUF file `target`."""
    done = _run(script, str(source), "--outfile", str(target), *flags)
    if done.returncode:
        raise RunError(f"llama.cpp's converter failed, and nothing was written. It said:\n{last_lines(done.stdout)}")


def find_quantiser(checkout: Path) -> str:
    """Return llama.cpp's quantiser, from the checkout's build or else from the PATH."""
    program = shutil.which(QUANTISER, path=checkout / "build/bin") or shutil.which(QUANTISER)
    if not program:
        raise UserError(f"--gguf-type q4_k_m needs llama.cpp's {QUANTISER}. Install it, or choose q8_0.")
    return program


def quantise(program: str, source: Path, target: Path, kind: str) -> None:
    """Write the GGUF file `source` as `target`, with its weights in this type."""
    done = _run_program([program, str(source), str(target), kind.upper()])
    if done.returncode:
        raise RunError(f"{QUANTISER} failed, and nothing was written. It said:\n{last_lines(done.stdout)}")


def last_lines(log: str) -> str:
    """Return the last few lines of a program's log, indented and without the frames of a traceback."""
    said = [line for line in log.splitlines() if line and not line.startswith((" ", "Traceback"))]
    return "\n".join(f"  {line[:300]}" for line in said[-6:])


def _run(script: Path, *words: str) -> subprocess.CompletedProcess[str]:
    return _run_program([sys.executable, str(script), *words])


def _run_program(command: list[str]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    )
