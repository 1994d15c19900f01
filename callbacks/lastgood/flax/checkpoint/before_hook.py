"""Lets a checkpoint from before the hook was added fill a state that has it."""

from collections.abc import Collection

from lastgood.flax import pytree
from lastgood.flax.checks.layout import StateLayout
from lastgood.flax.hook.record import FIELD
from lastgood.flax.hook.transformation import INNER_STATE
from lastgood.flax.pytree import PyTree


def positions_as_stored(layout: StateLayout, stored_names: Collection[str]) -> PyTree:
    """The positions of the state's leaves, in a tree without the hooks that a checkpoint lacks."""
    tree = layout.structure.unflatten(range(len(layout.names)))
    records = [
        path for path, _ in pytree.subtrees(tree) if path and pytree.name_of(path[-1:]) == FIELD
    ]
    for record in sorted(records, key=len, reverse=True):
        if f"{pytree.name_of(record)}.skipped" not in stored_names:
            children = pytree.children(pytree.at(tree, record[:-1]))
            fields = {pytree.name_of((key,)): child for key, child in children.items()}
            del fields[FIELD]
            old = fields[INNER_STATE] if fields.keys() == {INNER_STATE} else fields
            tree = pytree.replace(tree, {record[:-1]: old})
    return tree


def present_names(layout: StateLayout, stored_names: Collection[str]) -> dict[str, str]:
    """The name that each stored leaf has in the state."""
    stored = pytree.named(positions_as_stored(layout, stored_names))
    return {name: layout.names[position] for name, position in stored}
