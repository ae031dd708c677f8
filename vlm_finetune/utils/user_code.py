"""Loads the user's own code, reports its errors, identifies it by a digest, and sends it to other processes."""

import builtins
import dis
import functools
import hashlib
import inspect
import io
import pickle
import re
import runpy
import site
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import dill

from vlm_finetune.utils.errors import RunError, UserError, first_line

_LIBRARY_FOLDERS = (
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
    str(Path(__file__).parents[1]) + "/",
    "<frozen ",
)
_TYPED_IN = ("<stdin>", "<string>", "<ipython-input", "<python-input")
_MEMORY_ADDRESS = re.compile(r"0x[0-9a-fA-F]{6,}")

_script_folders: list[str] = []
"""The folders of the files that `run_file` has run. Another process needs them to import those files' neighbours."""


def run_file(path: Path) -> dict[str, Any]:
    """Run a Python file and return its global names. Like a script, the file can import the modules beside it."""
    folder = str(path.parent.absolute())
    if folder not in _script_folders:
        _script_folders.append(folder)
    with _importable([folder]), blamed_on(path):
        return runpy.run_path(str(path.absolute()))


def load_object(reference: str, flag: str) -> Any:
    """Run the file of a `FILE.py:NAME` reference, and return its object of that name.

    Args:
        reference: What the user wrote.
        flag: Where the user wrote it, such as `--metric`. Error messages show it.
    """
    file, _, name = reference.rpartition(":")
    if not file.endswith(".py") or not name:
        raise UserError(f"{flag} {reference} names no function. Write it as FILE.py:FUNCTION.")
    path = Path(file).expanduser()
    if not path.is_file():
        raise UserError(f"The {flag} file {path} does not exist.")
    found = run_file(path).get(name)
    if found is None:
        raise UserError(f"{path} has no function {name}(). Name one that it defines, as in {flag} {path}:FUNCTION.")
    return found


def load_function(reference: str, flag: str) -> Callable[..., Any]:
    """Load the function that `FILE.py:NAME` names, or raise a `UserError` if it cannot be called."""
    function: Callable[..., Any] = load_object(reference, flag)
    if not callable(function):
        raise UserError(f"{flag} {reference} is a {type(function).__name__}, which cannot be called. Name a function.")
    return function


@contextmanager
def blamed_on(path: Path) -> Iterator[None]:
    """Turn an exception in the block into a `UserError` that names the last line of `path` that it passed through."""
    try:
        yield
    except Exception as error:
        file = str(path.absolute())
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
        if isinstance(error, SyntaxError) and error.filename == file:
            lines.append(error.lineno)
        place = f"{path}:{lines[-1]}" if lines else path
        raise UserError(f"{place}: {type(error).__name__}: {first_line(error)}") from error


@contextmanager
def user_errors(label: str) -> Iterator[None]:
    """Turn an exception from the user's code in the block into a `UserError` that names its file and line.

    Args:
        label: The flag or the setting that gave the code, such as `--transform`.
    """
    try:
        yield
    except (UserError, RunError, MemoryError):
        raise
    except Exception as error:
        if type(error).__name__ == "OutOfMemoryError":  # torch's: the run explains it, and the memory probe expects it
            raise
        raise user_error(error, label) from error


def user_error(error: Exception, label: str, advice: str = "") -> UserError:
    """Return a `UserError` which says that `label` failed with `error`, and at which line of the user's code."""
    line = last_user_line(error)
    place = f" at {line}" if line else ""
    return UserError(f"{label} failed{place}: {type(error).__name__}: {first_line(error)}{advice}")


def last_user_line(error: BaseException) -> str | None:
    """Return the last place in the user's own code that `error` passed through, as `FILE:LINE`, if there is one."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        file = frame.filename
        if file.startswith(_TYPED_IN) or (file.endswith(".py") and not _is_library_file(file)):
            return f"{file}:{frame.lineno}"
    return None


class UserFunction:
    """Wraps a user's callable, so that its exceptions become `UserError`s and pickle can send it to a process."""

    def __init__(self, function: Callable[..., Any], label: str) -> None:
        self.function = function
        self.label = label

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        with user_errors(self.label):
            return self.function(*arguments, **keywords)

    def __getstate__(self) -> tuple[bytes, str]:
        return pack(self.function), self.label

    def __setstate__(self, state: tuple[bytes, str]) -> None:
        self.function, self.label = unpack(state[0]), state[1]


class _Pickler(dill.Pickler):
    """Pickles by name whatever another process can import, and leaves only the rest to dill, which copies it.

    Left to itself, dill also copies torch's optimizer classes, because `torch.optim` hides their modules. Such a copy
    is no subclass of the real `Optimizer`. It also copies the contents of a module that is not installed.
    """

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType) and value.__name__ != "__main__" and sys.modules.get(value.__name__) is value:
            return import_module, (value.__name__,)
        if not isinstance(value, type | FunctionType) or value.__module__ == "__main__":
            return NotImplemented
        is_importable = getattr(sys.modules.get(value.__module__), value.__qualname__, None) is value
        return value.__qualname__ if is_importable else NotImplemented


def pack(value: Any) -> bytes:
    """Serialize `value` for another process. Unlike pickle, this takes lambdas and the functions of a notebook."""
    pickled = io.BytesIO()
    try:
        _Pickler(pickled, recurse=True).dump(value)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise UserError(
            f"Your code cannot be sent to another process: {first_line(error)}. "
            "Create that object inside the function that uses it."
        ) from error
    return pickle.dumps((_script_folders, pickled.getvalue()))


def unpack(packed: bytes) -> Any:
    """Return the value that `pack` has serialized."""
    folders, pickled = pickle.loads(packed)
    _script_folders.extend(folder for folder in folders if folder not in _script_folders)
    with _importable(folders):
        return dill.loads(pickled, ignore=True)


@contextmanager
def _importable(folders: list[str]) -> Iterator[None]:
    sys.path[:0] = folders
    try:
        yield
    finally:
        for folder in folders:
            sys.path.remove(folder)


def code_identity(code: Any) -> str:
    """Return `NAME@DIGEST` for a function, a class, a partial or an instance. It is the same in every process."""
    return f"{code_name(code)}@{code_digest(code)}"


def code_name(code: Any) -> str:
    """Return a name for people to read. It contains no path, and stays the same when the user's file moves."""
    if isinstance(code, UserFunction):
        return code_name(code.function)
    if isinstance(code, functools.partial):
        return code_name(code.func)
    if isinstance(code, MethodType):
        return code_name(code.__func__)
    named = inspect.unwrap(code) if hasattr(code, "__qualname__") else type(code)
    return str(named.__name__) if _is_users(named) else f"{named.__module__}.{named.__qualname__}"


def code_digest(code: Any) -> str:
    """Return a hash of what `code` does.

    The hash covers the instructions, the arguments and attributes, and the user's other functions and constants that
    the code refers to. A library's code counts by its name alone. Comments, line numbers and paths do not count.

    It is taken from the bytecode, because the source of a notebook's function is not known in another process, and a
    file may have been edited since it was imported. So the hash differs between minor versions of Python.
    """
    return hashlib.sha256(repr(_describe(code, ())).encode()).hexdigest()[:16]


def _describe(value: Any, parents: tuple[int, ...]) -> Any:
    """Return nested lists of plain values that change when the behaviour of `value` does.

    Args:
        parents: The ids of the objects that are being described, to end the recursion at a cycle.
    """
    if value is None or type(value) in (bool, int, float, str, bytes):
        return value
    if id(value) in parents:
        return "cycle"
    parents = (*parents, id(value))
    if isinstance(value, set | frozenset):
        return sorted(repr(_describe(item, parents)) for item in value)
    parts = value if isinstance(value, list | tuple) else _parts_of(value)
    return [_describe(part, parents) for part in parts]


def _parts_of(value: Any) -> list[Any]:
    """Return the values that decide how `value` behaves."""
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, ModuleType):
        return [value.__name__]
    if isinstance(value, CodeType):
        return [(op.opname, op.argval) for op in dis.get_instructions(value)]
    if isinstance(value, UserFunction):
        return [value.function]
    if isinstance(value, functools.partial):
        return [value.func, value.args, sorted(value.keywords.items())]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, functools.cached_property):
        return [value.func]
    if isinstance(value, FunctionType) and _is_users(value):
        return _parts_of_function(value)
    if isinstance(value, type):
        return _parts_of_class(value) if _is_users(value) else [code_name(value)]
    if "__wrapped__" in getattr(value, "__dict__", ()) or isinstance(value, staticmethod | classmethod):
        return [value.__wrapped__]  # a library's decorator, such as functools.cache
    if inspect.isroutine(value):
        return [getattr(value, "__qualname__", "")]
    return _parts_of_instance(value)


def _parts_of_function(function: FunctionType) -> list[Any]:
    instructions = list(_all_instructions(function.__code__))
    global_names = sorted({op.argval for op in instructions if op.opname in ("LOAD_GLOBAL", "LOAD_NAME")})
    used = [function.__globals__.get(name, getattr(builtins, name, None)) for name in global_names]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the variable has no value yet
            used.append(cell.cell_contents)
    # Of a module of the user's, as in `helpers.clean(text)`, only the attributes that the function names count.
    attributes = sorted({op.argval for op in instructions if op.opname in ("LOAD_ATTR", "LOAD_METHOD")})
    modules = [value for value in used if isinstance(value, ModuleType) and _is_users(value)]
    used += [vars(module).get(name) for module in modules for name in attributes]
    return [function.__code__, function.__defaults__, function.__kwdefaults__, used]


def _all_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield the instructions of `code`, and of the functions and comprehensions inside it."""
    for instruction in dis.get_instructions(code):
        yield instruction
        if isinstance(instruction.argval, CodeType):
            yield from _all_instructions(instruction.argval)


def _parts_of_class(cls: type) -> list[Any]:
    members = [
        (name, member)
        for name, member in sorted(vars(cls).items())
        if isinstance(member, FunctionType) or not name.startswith(("__", "_abc_"))
    ]
    return [cls.__bases__, members]


def _parts_of_instance(value: Any) -> list[Any]:
    kind, attributes = type(value), getattr(value, "__dict__", {})
    if _is_users(kind):
        slots = [getattr(value, name, None) for name in getattr(kind, "__slots__", ())]
        return [kind, sorted(attributes.items()), slots]
    if hasattr(kind, "tolist"):  # the repr of an array or a tensor leaves numbers out
        return [kind, repr(value.tolist())]
    if kind.__repr__ is not object.__repr__:
        return [kind, _MEMORY_ADDRESS.sub("", repr(value))]
    return [kind, sorted((name, item) for name, item in attributes.items() if not name.startswith("_"))]


def _is_users(code: Any) -> bool:
    """Return whether a function, a class or a module is the user's own, and not a part of an installed library."""
    if isinstance(code, FunctionType):
        return not _is_library_file(code.__code__.co_filename)
    module = code if isinstance(code, ModuleType) else sys.modules.get(code.__module__)
    if module is None or module.__name__ == "__main__":
        return isinstance(code, type)  # a class from a notebook, or from a file that `run_file` has run
    file = getattr(module, "__file__", None)
    return file is not None and not _is_library_file(file)


def _is_library_file(file: str) -> bool:
    return file.startswith(_LIBRARY_FOLDERS) or "/site-packages/" in file
