"""A Trainer's checkpoint that is written while training goes on.

The Trainer writes its folder at once, but with each weight replaced by a number and with no
optimizer state. So it settles every file and name. The tensors follow, from a copy on the host.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.optim import Optimizer

from lastgood.torch import raw
from lastgood.torch.capture.snapshot_memory import SnapshotMemory
from lastgood.torch.checkpoint.host_copy import HostCopy
from lastgood.transformers import _compat


class DeferredFolder:
    """Call `holding_back` around the Trainer's save, then `take`, and `write` in any thread.

    Args:
        model: None if its weights are to be written as they are, as a small adapter's are.

    Attributes:
        files: The content of each file that is not deferred, by its path in the folder.
    """

    def __init__(self, model: nn.Module | None, optimizer: Optimizer) -> None:
        self.files: dict[str, bytes] = {}
        self._model = model
        self._optimizer = optimizer
        self._weights: list[Tensor] = []
        self._optimizer_state: dict[str, Any] | None = None
        self._numbers: dict[str, tuple[dict[str, int], Any]] = {}  # by file, with its metadata
        self._copy: HostCopy[tuple[dict[int, Tensor], Any]] | None = None

    @contextmanager
    def holding_back(self) -> Iterator[None]:
        with ExitStack() as hooks:
            hooks.enter_context(self._optimizer.register_state_dict_post_hook(self._hold_state))
            if self._model is not None:
                # PyTorch sets an attribute on the hook, which a method would refuse.
                hook = self._model.register_state_dict_post_hook(
                    lambda module, state, *rest: self._hold_weights(state)
                )
                hooks.enter_context(hook)
            yield

    def take(self, folder: Path, snapshot: SnapshotMemory | None) -> None:
        """Reads what the Trainer has written, and copies what it has not.

        Raises:
            ValueError: It has done more with the weights than to name them.
        """
        for path in filter(Path.is_file, sorted(folder.rglob("*"))):
            name = path.relative_to(folder).as_posix()
            if self._model is not None and name == _compat.WHOLE_WEIGHTS_FILE:
                with safe_open(path, "pt") as file:
                    numbers = {
                        key: self._number_in(file.get_tensor(key)) for key in file.offset_keys()
                    }
                    self._numbers[name] = numbers, file.metadata()
            else:
                self.files[name] = path.read_bytes()
        if self._weights and self._optimizer_state is not None and not self._numbers:
            raise ValueError(f"the weights are not in {_compat.WHOLE_WEIGHTS_FILE}")
        needed = {
            n: self._weights[n] for numbers, _ in self._numbers.values() for n in numbers.values()
        }
        self._copy = HostCopy((needed, self._optimizer_state), snapshot)
        self._weights, self._optimizer_state = [], None

    def write(self, folder: Path) -> None:
        assert self._copy is not None
        weights, optimizer_state = self._copy.get()
        for name, content in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        for name, (numbers, metadata) in self._numbers.items():
            tensors = {key: weights[number].contiguous() for key, number in numbers.items()}
            safetensors.torch.save_file(tensors, folder / name, metadata)
        torch.save(optimizer_state, folder / _compat.OPTIMIZER_FILE)

    def _hold_state(self, optimizer: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
        self._optimizer_state = state
        return {}

    def _hold_weights(self, state: dict[str, Any]) -> None:
        """Tied weights get the same number, by which the Trainer sees that they are."""
        by_view: dict[object, Tensor] = {}
        for name, tensor in state.items():
            if not (isinstance(tensor, Tensor) and raw.is_dense(tensor)):
                raise ValueError(f"{name} is no plain tensor")
            key = raw.view_key(tensor) if tensor.numel() else name
            if key not in by_view:
                by_view[key] = torch.tensor([len(self._weights)], device="cpu")
                self._weights.append(tensor)
            state[name] = by_view[key]

    def _number_in(self, stored: Tensor) -> int:
        if stored.shape != (1,) or stored.dtype is not torch.int64:
            raise ValueError("the model changes its weights as it saves them")
        return int(stored)
