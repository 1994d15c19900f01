"""The tensors that a Trainer's own resume would not bring back, and the way back for them.

It loads rank 0's files on every rank, with PEFT only the adapter, and by the live names, though
`save_pretrained` gives some models' weights the names that they have on the Hub.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from lastgood.core.errors import CannotResume, check_format
from lastgood.storage import layout
from lastgood.storage.schema import FORMAT, OwnParts, TrainerOwn
from lastgood.torch import _compat as torch_compat
from lastgood.torch import dtensor
from lastgood.torch.checkpoint import files, own_parts, trial
from lastgood.torch.optimizers import weights_of
from lastgood.torch.state import smallest_within
from lastgood.transformers import _compat

_BUFFER_BYTES = 2**20  # beside an adapter. Larger buffers are taken for a quantized base


def stored(folder: Path) -> dict[str, Path]:
    """The names of the model's tensors in a checkpoint, and the file that has each."""
    found: dict[str, Path] = {}
    for path in folder.glob("*.safetensors"):
        if _compat.WEIGHTS_FILE.fullmatch(path.name):
            with safe_open(path, "pt") as file:
                found |= dict.fromkeys(file.keys(), path)
    return found


def left_out(model: nn.Module, folder: Path) -> OwnParts:
    """The trained weights and the buffers that the Trainer has not written to `folder`."""
    live = model.state_dict()
    names = stored(folder).keys()
    written = [live[name] for name in names if name in live] or _adapter_tensors(model)
    if not (written and names <= live.keys()):
        return []  # they are under other names, or in a file of a subclass's
    places = {tensor.data_ptr() for tensor in written}
    trained = {name for name, weight in model.named_parameters() if weight.requires_grad}
    buffers = {id(live[name]): name for name, _ in model.named_buffers() if name in live}
    small = smallest_within([live[name] for name in buffers.values()], _BUFFER_BYTES)
    needed = sorted(trained & live.keys() | {buffers[id(buffer)] for buffer in small})
    return [[[name], live[name]] for name in needed if live[name].data_ptr() not in places]


def outside(model: nn.Module, optimizer: torch.optim.Optimizer) -> OwnParts:
    """The optimizer's weights that are not the model's, such as a loss's, by their positions."""
    inside = set(model.parameters())
    numbered = enumerate(weights_of(optimizer))
    return [[[position], weight.detach()] for position, weight in numbered if weight not in inside]


def write_own(folder: Path, rank: int, own: OwnParts, part: str = "rank") -> None:
    if own:
        content: TrainerOwn = {"format": FORMAT, "own": own}
        folder.mkdir(parents=True, exist_ok=True)
        files.write(content, folder / layout.trainer_own(rank, part))


def read_own(folder: Path, rank: int, part: str = "rank") -> OwnParts:
    path = folder / layout.trainer_own(rank, part)
    if not path.exists():
        return []
    content: TrainerOwn = files.read(path)
    check_format(content.get("format"), FORMAT, path)
    return content["own"]


def load_own(model: nn.Module, optimizer: torch.optim.Optimizer, folder: Path, rank: int) -> None:
    for (key,), tensor in read_own(folder, rank):
        if isinstance(key, int):
            weights_of(optimizer)[key].detach().copy_(tensor)
        else:
            own_parts.put_into_module(model, [[[key], tensor]])


def load_added_adapter(model: nn.Module, folder: Path) -> bool:
    """Loads one from the model's own `add_adapter`, which the Trainer saves and cannot load.

    Returns:
        Whether there is one.
    """
    path = folder / _compat.ADAPTER_FILE
    if not (isinstance(model, PreTrainedModel) and has_adapters(model) and path.exists()):
        return False
    from peft import set_peft_model_state_dict

    saved = {name.removeprefix(_compat.ADAPTER_PREFIX): t for name, t in load_file(path).items()}
    set_peft_model_state_dict(model, saved, model.active_adapters()[0])
    return True


def load_renamed(model: nn.Module, folder: Path) -> None:
    """Call after the Trainer has loaded `folder`."""
    saved = set(map(torch_compat.uncompiled_path, stored(folder)))
    live = set(map(torch_compat.uncompiled_path, model.state_dict()))
    if saved <= live or not isinstance(model, PreTrainedModel):
        return
    types = {weight.dtype for weight in model.parameters()}
    dtype = types.pop() if len(types) == 1 else torch.float32
    config = copy.deepcopy(model.config)
    load: Callable[..., Any] = type(model).from_pretrained
    with torch.random.fork_rng(devices=[]):
        renamed, report = load(folder, config=config, dtype=dtype, output_loading_info=True)
    made_up = set(report["missing_keys"])
    found = {name: tensor for name, tensor in renamed.state_dict().items() if name not in made_up}
    model.load_state_dict(found, strict=False)


def require_same(model: nn.Module, folder: Path) -> None:
    """Compares a trial with the live model, one tensor at a time."""
    found = [*folder.rglob("*.safetensors*"), *folder.rglob("*model*.bin")]
    if not found:
        raise CannotResume(
            "Its checkpoints hold no model that the Trainer would load. Have a subclass that "
            "saves it in its own way override `_load_from_checkpoint` too."
        )
    live = model.state_dict()
    for name, path in stored(folder).items():
        if name in live:
            with safe_open(path, "pt") as file:
                saved = dtensor.part_of(file.get_tensor(name), live[name])
                trial.require_same(live[name], saved, (name,))
    for (name,), tensor in read_own(folder, 0):
        if name in live:
            trial.require_same(live[name], tensor, (name,))


@contextmanager
def abridged(model: nn.Module, optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """A block in which their state dicts leave out the large tensors.

    With adapters the model's is whole: PEFT looks up those that it saves, which are few.
    """

    def drop_large(module: nn.Module, state: dict[str, Any], *rest: object) -> None:
        for name, tensor in () if has_adapters(model) else trial.abridged(state).items():
            if isinstance(tensor, Tensor) and tensor.is_meta:
                del state[name]

    with (
        model.register_state_dict_post_hook(drop_large),
        optimizer.register_state_dict_post_hook(lambda _, state: trial.abridged(state)),
    ):
        yield


def has_adapters(model: nn.Module) -> bool:
    """Whether it is a PEFT model, of which the Trainer saves only those."""
    return bool(getattr(model, "peft_config", ()))


def _adapter_tensors(model: nn.Module) -> list[Tensor]:
    adapters = getattr(model, "peft_config", ())
    if not adapters:
        return []
    from peft import get_peft_model_state_dict

    states = (
        get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
        for name in adapters
    )
    return [tensor for state in states for tensor in state.values()]
