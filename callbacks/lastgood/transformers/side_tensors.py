"""Finds the tensors that a Trainer or its callbacks keep beside the model."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn
from transformers import Trainer

from lastgood.torch import _compat as torch_compat
from lastgood.torch import averages, dtensor, tree
from lastgood.torch.optimizers import weights_of
from lastgood.transformers import _compat

_MAX_ITEMS = 16  # of a container that is searched for modules


class SideTensor(NamedTuple):
    """This rank's part of a tensor.

    Attributes:
        place: Its module and its key. None in an average that every step carries for its name.
    """

    tensor: Tensor
    place: tuple[object, str] | None
    is_callbacks: bool


def find(trainer: Trainer) -> dict[str, SideTensor]:
    """Each by a name that the next process will give it too."""
    assert trainer.model is not None
    assert trainer.optimizer is not None
    model = torch_compat.unwrap_model(trainer.model)
    optimized = weights_of(torch_compat.unwrap_optimizer(trainer.optimizer))
    seen = set(map(id, (*model.parameters(), *model.buffers(), *optimized)))
    found: dict[str, SideTensor] = {}
    for name, side in _held(trainer, model):
        if id(side.tensor) not in seen and not nn.parameter.is_lazy(side.tensor):
            seen.add(id(side.tensor))
            while name in found:  # two callbacks are of one class
                name += "'"
            found[name] = side._replace(tensor=dtensor.local(side.tensor))
    return found


def _held(trainer: Trainer, model: nn.Module) -> Iterator[tuple[str, SideTensor]]:
    callbacks = _compat.callbacks(trainer)
    for holder, key in averages.find(model, callbacks):
        average = getattr(holder, key)
        state = average.state_dict(keep_vars=True) if isinstance(average, nn.Module) else average
        for name, tensor in tree.named_tensors(state, f"{type(holder).__name__}.{key}"):
            yield name, SideTensor(tensor, None, is_callbacks=True)
    for owner in (*callbacks, trainer):
        for prefix, root in _modules_of(owner):
            for name, module, key in () if root is model else _places_in(root, prefix):
                yield name, SideTensor(getattr(module, key), (module, key), owner is not trainer)


def _modules_of(owner: object) -> list[tuple[str, nn.Module]]:
    held = {}
    for attribute, value in vars(owner).items():
        name = f"{type(owner).__name__}.{attribute}"
        held[name] = value
        if type(value) in (dict, list, tuple) and len(value) <= _MAX_ITEMS:
            items = value.items() if isinstance(value, dict) else enumerate(value)
            held |= {f"{name}.{key}": item for key, item in items}
    return [(name, value) for name, value in held.items() if isinstance(value, nn.Module)]


def _places_in(root: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module, str]]:
    """Leaves out caches, and the gathered copies that FSDP2 keeps after a forward pass."""
    has_shards = any(hasattr(type(module), "reshard") for module in root.modules())
    for path, module in root.named_modules(prefix=prefix):
        for key, weight in module.named_parameters(recurse=False):
            if dtensor.is_sharded(weight) or not has_shards:
                yield f"{path}.{key}", module, key
        for key, _ in module.named_buffers(recurse=False):
            if torch_compat.is_persistent(module, key):
                yield f"{path}.{key}", module, key
