"""Loads the weights of a halt's checkpoint into a bare model, whichever front end wrote it."""

import io
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lastgood.storage import layout, runs
from lastgood.torch.checkpoint import files, own_parts, sharded


def load_weights(model: nn.Module, checkpoint: str) -> None:
    """From a single file, a folder of shards, or the folder of a Hugging Face Trainer."""
    parent, _, name = checkpoint.rpartition("/")
    folder = runs.locate(parent)
    if name not in folder.subfolders():
        stored = torch.load(io.BytesIO(folder.read(name)), "cpu", weights_only=False)
        model.load_state_dict(stored.get("model") or stored["state_dict"])
        return
    with (folder / name).fetched() as path:
        shards = path if (path / layout.SHARDED_REST).exists() else path / "pytorch_model_fsdp_0"
        if shards.is_dir():
            _load_shards(model, shards)
        else:
            _load_pretrained(model, path)


def _load_shards(model: nn.Module, folder: Path) -> None:
    weights = model.state_dict()
    try:
        sharded.read_into({"model": weights}, folder)
    except ValueError:
        sharded.read_into({"state_dict": weights}, folder)  # Lightning's `ModelParallelStrategy`
    model.load_state_dict(weights)


def _load_pretrained(model: nn.Module, folder: Path) -> None:
    """Such files leave out tied weights, and all but the adapter of a model that has one."""
    adapter = next(iter(getattr(model, "peft_config", ())), None)
    # An adapter that has a name of its own is in a folder of that name.
    saved = _tensors_in(folder) or _tensors_in(folder / (adapter or ""))
    if adapter:
        from peft import PeftModel, set_peft_model_state_dict

        prefix = "" if isinstance(model, PeftModel) else "base_model.model."
        saved = {name.removeprefix(prefix): tensor for name, tensor in saved.items()}
        report: Any = set_peft_model_state_dict(model, saved, adapter)
    else:
        report = model.load_state_dict(saved, strict=False)
    path = folder / layout.trainer_own(0, "rank")  # the guard adds it to the Trainer's files
    own = files.read(path)["own"] if path.exists() else []
    own = [[[name], tensor] for (name,), tensor in own if isinstance(name, str)]
    own_parts.put_into_module(model, own)
    missing = set(report.missing_keys) - {name for (name,), _ in own}
    weights = model.named_parameters(remove_duplicate=False)
    loaded = {weight for name, weight in weights if name not in missing}
    left = [name for name, w in model.named_parameters() if w.requires_grad and w not in loaded]
    if misfits := report.unexpected_keys or left:
        raise ValueError(
            f"The checkpoint {folder} does not fit `model=`: only one of them has {misfits[0]}. "
            "Load the weights from it yourself, and leave `model=` out."
        )


def _tensors_in(folder: Path) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    for path in folder.glob("*model*.bin"):
        found |= files.read(path)
    for path in folder.glob("*model*.safetensors"):
        from safetensors.torch import load_file

        found |= load_file(path)
    return found
