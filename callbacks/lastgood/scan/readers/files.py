"""Tells a file's format by its content, and says what a file is that has none of them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from lastgood.scan.location import Location
from lastgood.scan.readers import flax_msgpack, safetensors, torch_save
from lastgood.scan.readers.contents import Contents, Unreadable
from lastgood.scan.readers.handles import OpenFiles

_HEAD = 2**14  # bytes
_TORCH_MEMBER = re.compile(rb"/(data\.pkl|data/\d|version|byteorder|\.format_version)")
_FOREIGN = {
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the real file with `git lfs pull`",
    rb"\x80[\x02-\x05]": "a plain pickle, which is not supported",
    rb"\x1f\x8b|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh\d1AY": "compressed. Unpack it first",
    rb".{257}ustar": "a tar archive. Unpack it first",
    rb"\x89HDF": "an HDF5 file, which is not supported",
    rb"\x93NUMPY": "a NumPy file, which is not supported",
    rb"GGUF": "a GGUF file, which is not supported",
    rb"\x00+\Z": "blank: it starts with nothing but zero bytes",
    rb"[\t\n\r -~]+\Z": "text, not a checkpoint",
}
_UNKNOWN = "not a torch.save, safetensors or Flax msgpack file"


def recognises(path: Location) -> bool:
    """Whether a file that nobody has called a checkpoint is one."""
    try:
        with path.open("rb") as file:
            head = file.read(_HEAD)
    except OSError:
        return False
    if head.startswith(torch_save.ZIP_MAGIC):
        first_member = head[30 : 30 + int.from_bytes(head[26:28], "little")]
        return bool(_TORCH_MEMBER.search(first_member))
    return _is_legacy(head) or safetensors.recognises(head) or flax_msgpack.recognises(head)


def read(path: Location, opened: OpenFiles) -> Contents:
    if not path.is_file():
        # Opening a pipe would wait for ever.
        raise Unreadable("it is not a regular file" if path.exists() else "it does not exist")
    file = opened.open(path)
    head = file.read(_HEAD)
    if not head:
        raise Unreadable("it is empty")
    if head.startswith(torch_save.ZIP_MAGIC) or _is_legacy(head):
        return torch_save.read(file)
    if safetensors.recognises(head):
        return safetensors.read(file)
    if flax_msgpack.recognises(head):
        return flax_msgpack.read(file)
    foreign = (what for start, what in _FOREIGN.items() if re.match(start, head, re.DOTALL))
    if what := next(foreign, None):
        raise Unreadable(f"it is {what}")
    if flax_msgpack.may_be(head):
        # Its first array may lie further in. An error here says only that the guess was wrong.
        try:
            if (contents := flax_msgpack.read(file)).tensors:
                return contents
        except (Unreadable, TypeError, ValueError, AttributeError, RecursionError):
            pass
    raise Unreadable(f"it is {_UNKNOWN}, and other formats are not supported")


def read_part(path: Location, opened: OpenFiles) -> Contents:
    """`read`, for one of a checkpoint's several files."""
    with blaming(path.name):
        return read(path, opened)


@contextmanager
def blaming(name: str) -> Iterator[None]:
    try:
        yield
    except Unreadable as error:
        raise Unreadable(f"{name}: {error}") from error


def _is_legacy(head: bytes) -> bool:
    return head.startswith(b"\x80") and torch_save.LEGACY_MAGIC in head[:32]
