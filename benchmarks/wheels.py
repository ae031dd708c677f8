"""Gathers the wheels that `benchmarks.gpu` needs and a stock PyTorch image lacks, for a machine with no network."""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).parents[1]
WHEELS = ROOT / ".wheels"
MOST_BYTES = 55 * 10**6

# The oldest `datasets` takes any pyarrow. TRL declares a newer one, but its side of the benchmark runs on this.
_PINNED = [
    "bitsandbytes",
    "datasets",
    "fiddle",
    "imagehash",
    "liger-kernel",
    "num2words",
    "peft",
    "platformdirs",
    "rapidfuzz",
    "trl",
]
_THEIR_NEEDS = ["dill==0.3.8", "multiprocess==0.70.16", "graphviz==0.21", "libcst==1.10.0"]
_PLATFORMS = [f"--platform=manylinux{tag}_x86_64" for tag in ("_2_28", "_2_27", "_2_24", "2014")]


def requirements() -> list[str]:
    """Each at its oldest supported version, or else at its tested one."""
    files = (ROOT / "constraints.txt", ROOT / "constraints-oldest.txt")
    pins = {line.partition("==")[0]: line for file in files for line in file.read_text().splitlines()}
    return [*(pins[name] for name in _PINNED), *_THEIR_NEEDS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python-version", default="3.12", help="Of the GPU machine, which is Linux on x86-64")
    version = parser.parse_args().python_version
    with TemporaryDirectory() as folder:
        options = ["--quiet", "--no-deps", "--only-binary=:all:", f"--python-version={version}", f"--dest={folder}"]
        if subprocess.run([sys.executable, "-m", "pip", "download", *options, *_PLATFORMS, *requirements()]).returncode:
            sys.exit(f"pip could not gather the wheels, so {WHEELS} is as it was.")
        size = sum(wheel.stat().st_size for wheel in Path(folder).iterdir())
        if size >= MOST_BYTES:
            sys.exit(f"The wheels take {size / 1e6:.1f} MB, and the limit is {MOST_BYTES / 1e6:.0f}.")
        for earlier in WHEELS.glob("*.whl"):  # two versions of a package would stop the install
            earlier.unlink()
        shutil.copytree(folder, WHEELS, dirs_exist_ok=True)
    WHEELS.chmod(0o755)  # it took the temporary folder's mode
    print(f"{WHEELS} holds {size / 1e6:.1f} MB of wheels for Python {version}.")


if __name__ == "__main__":
    main()
