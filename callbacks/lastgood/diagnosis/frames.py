"""Finds the user's own line in a call stack, and the function that it calls."""

import ast
import functools
import inspect
import itertools
import linecache
import sysconfig
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import CodeType
from typing import NamedTuple

_PACKAGE = str(Path(__file__).parent.parent)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_FRAMEWORKS = {
    *("torch", "lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities"),
    *("jax", "jaxlib", "flax", "optax", "equinox", "numpyro", "torchmetrics"),
    *("numpy", "jaxtyping", "typing_extensions.py"),
}
_OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.Pow: "pow",
    ast.Mod: "mod",
    ast.MatMult: "matmul",
}


class Frame(NamedTuple):
    """A function, and the offset of the instruction that it is running."""

    code: CodeType
    offset: int

    @property
    def line(self) -> int | None:
        return self._position()[0]

    @property
    def source(self) -> str | None:
        return linecache.getline(self.code.co_filename, self.line or 0).strip() or None

    @property
    def callee(self) -> str | None:
        """From the source, since a compiled function leaves no frame, and a derivative no name."""
        _, end_line, column, end_column = self._position()
        nodes = _calls(self.code.co_filename).get((end_line, end_column), [])
        # A method call on a line of its own starts at the method's name, and is the innermost.
        node = next((n for n in nodes if n.col_offset == column), nodes[-1] if nodes else None)
        return _name(node) if node else None

    def _position(self) -> tuple[int | None, ...]:
        return next(itertools.islice(self.code.co_positions(), max(self.offset, 0) // 2, None))


def stack() -> list[Frame]:
    """The frames that are running, from the caller's outwards."""
    running = traceback.walk_stack(inspect.currentframe())
    return [Frame(frame.f_code, frame.f_lasti) for frame, _ in running][1:]


def user_index(frames: Sequence[Frame]) -> int | None:
    """The position of the user's innermost frame. `frames` run from the inside out.

    If all of the code is installed, the user's is whatever is not a framework.
    """
    owners = [package_of(frame.code.co_filename) for frame in frames]
    if None in owners:
        return owners.index(None)
    return next((i for i, frame in enumerate(frames) if _is_in_library(frame)), None)


def users_frame(frames: Sequence[Frame]) -> Frame | None:
    index = user_index(frames)
    return None if index is None else frames[index]


def library_frame(frames: Sequence[Frame]) -> Frame | None:
    """The innermost of `frames` that is in an installed library, other than a framework."""
    return next(filter(_is_in_library, frames), None)


def _is_in_library(frame: Frame) -> bool:
    package = package_of(frame.code.co_filename)
    return bool(package) and package not in _FRAMEWORKS


def is_ours(filename: str) -> bool:
    return filename.startswith(_PACKAGE + "/")


@functools.cache
def package_of(filename: str) -> str | None:
    """The installed package that a file is in; "" for Python's and ours; None for the user's."""
    generated = filename.startswith(("<frozen", "<eval_with_key"))
    if generated or is_ours(filename):
        return ""
    parts = Path(filename).parts
    for folder in ("site-packages", "dist-packages"):
        if folder in parts:
            return parts[parts.index(folder) + 1]
    return "" if filename.startswith(_STANDARD_LIBRARY) else None


@functools.lru_cache(maxsize=32)
def _calls(filename: str) -> dict[tuple[int | None, int | None], list[ast.expr | ast.stmt]]:
    """A file's calls and operations by where they end, outermost first."""
    try:
        tree = ast.parse("".join(linecache.getlines(filename)))
    except SyntaxError:
        return {}
    found: dict[tuple[int | None, int | None], list[ast.expr | ast.stmt]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Call | ast.BinOp | ast.AugAssign):
            found.setdefault((node.end_lineno, node.end_col_offset), []).append(node)
    return found


def _name(node: ast.AST) -> str | None:
    if isinstance(node, ast.BinOp | ast.AugAssign):
        return _OPERATORS.get(type(node.op))
    if isinstance(node, ast.Call):
        return _name(node.func)
    if isinstance(node, ast.Attribute):
        return _name(node.value) if node.attr == "apply" else node.attr
    return node.id if isinstance(node, ast.Name) else None
