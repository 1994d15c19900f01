"""One model in several files, which an index lists or whose names count them."""

import json
import re

from lastgood.scan.location import Location
from lastgood.scan.readers import files
from lastgood.scan.readers.contents import Contents, Unreadable
from lastgood.scan.readers.handles import OpenFiles

INDEX_SUFFIX = ".index.json"

_NUMBERED = re.compile(r"(.*-)(\d{1,5})(-of-(\d{1,5})\.(?:safetensors|bin|msgpack))")


def listed(index: Location) -> dict[str, list[str]]:
    """The names of the tensors in each shard."""
    try:
        places = json.loads(index.read_bytes())["weight_map"].items()
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise Unreadable("it is not JSON with a weight_map") from error
    shards: dict[str, list[str]] = {}
    for tensor, shard in places:
        shards.setdefault(str(shard), []).append(tensor)
    if not shards:
        raise Unreadable("its weight_map is empty")
    return shards


def series(name: str, present: set[str]) -> list[str]:
    """All the shards that go with `model-00001-of-00003.safetensors`. Empty for other names."""
    if not (match := _NUMBERED.fullmatch(name)):
        return []
    before, number, after, count = match.groups()
    names = [f"{before}{i:0{len(number)}d}{after}" for i in range(int(count) + 1)]
    names = names[:-1] if names[0] in present else names[1:]
    return names if name in names else []


def read_index(index: Location, opened: OpenFiles) -> Contents:
    return read(listed(index), index, opened)


def read(shards: dict[str, list[str]], beside: Location, opened: OpenFiles) -> Contents:
    folder = beside.parent
    if missing := [name for name in sorted(shards) if not (folder / name).exists()]:
        more = f", and {len(missing) - 1} more" if missing[1:] else ""
        raise Unreadable(f"the shard {missing[0]} is missing{more}")
    contents = Contents("")
    for name, expected in sorted(shards.items()):
        part = files.read_part(folder / name, opened)
        absent = set(expected) - {tensor.name for tensor in part.tensors}
        if absent and part.format == "safetensors":
            raise Unreadable(f"the shard {name} lacks {min(absent)}, which the index puts there")
        contents.format = part.format
        contents.include(part)
    return contents
