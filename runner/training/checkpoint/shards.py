"""A checkpoint's sharded tensors, in a folder of torch.distributed.checkpoint.

The rest of the state has an empty (`meta`) tensor in the place of each. Their keys in the folder
are their numbers, in the order that they occur there.
"""

import pickle
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed import tensor as distributed
from torch.distributed.checkpoint import metadata
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from runner.base.errors import ConfigError, WriteError
from runner.base.files import display_path
from runner.training.devices import map_tensors

_BY_ROWS = (Shard(0),)


def full_tensor(tensor: Any) -> Any:
    """Gather a sharded tensor. Every process must call this."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def write(folder: Path, state: dict[str, Any], group: Any) -> dict[str, Any]:
    """Write this process's shards. Returns `state` with placeholders for the sharded tensors."""
    tensors: dict[str, Tensor] = {}

    def set_aside(tensor: Any) -> Any:
        if not (isinstance(tensor, DTensor) and tensor.placements == _BY_ROWS):
            return full_tensor(tensor)
        tensors[str(len(tensors))] = tensor
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    rest = map_tensors(set_aside, state)
    try:
        save(tensors, checkpoint_id=folder, process_group=group)
    except CheckpointException as error:
        raise WriteError(
            f"Could not write to {folder}: {_cause(error)}.",
            "Make room there, or make it writable. What was saved before is intact.",
        ) from None
    return rest  # type: ignore[no-any-return]


def read(folder: Path, state: dict[str, Any], mesh: DeviceMesh | None = None) -> dict[str, Any]:
    """`state` with this process's slices in their places or, with no `mesh`, the whole tensors."""
    tensors: dict[str, Tensor] = {}

    def allocate(tensor: Any) -> Any:
        if not tensor.is_meta:
            return tensor
        tensors[str(len(tensors))] = room = (
            distributed.empty(
                tensor.shape, dtype=tensor.dtype, device_mesh=mesh, placements=_BY_ROWS
            )
            if mesh
            else torch.empty_like(tensor, device="cpu")
        )
        return room

    filled: dict[str, Any] = map_tensors(allocate, state)
    try:
        with warnings.catch_warnings(action="ignore"):
            load(tensors, storage_reader=_SafeReader(folder), no_dist=True)
    except CheckpointException as error:
        raise ConfigError(
            f"{display_path(folder)} cannot be read: {_cause(error)}.",
            "Every process must see the run's folder.",
        ) from None
    return filled


def shard_state(
    state: dict[str, Any], parameters: Collection[str], mesh: DeviceMesh
) -> dict[str, Any]:
    """Shard a checkpoint that was saved whole. `parameters` are the model's parameter names."""

    def sliced(tensor: Tensor) -> Tensor:
        # A count of steps has no rows.
        if not tensor.ndim:
            return tensor
        return distributed.distribute_tensor(tensor.to_dense(), mesh, _BY_ROWS, src_data_rank=None)

    engine = state["engine"]
    for weights in filter(None, [engine["model"], state["run"].get("watch", {}).get("weights")]):
        weights.update({name: sliced(weights[name]) for name in weights if name in parameters})
    engine["training_weights"] = map_tensors(sliced, engine["training_weights"])
    for optimizer in engine["optimizers"].values():
        optimizer["state"] = map_tensors(sliced, optimizer["state"])
    return state


class _SafeReader(FileSystemReader):
    """torch's reader unpickles `.metadata` freely, which could run any code."""

    def read_metadata(self, *_: Any, **__: Any) -> metadata.Metadata:
        with Path(self.path, ".metadata").open("rb") as file:
            return _MetadataUnpickler(file).load()  # type: ignore[no-any-return]


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        plain = (
            module == metadata.__name__ and isinstance(vars(metadata).get(name), type),
            (module, name) == ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
            (module, name) == ("torch.serialization", "_get_layout"),
            module == "torch"
            and (name == "Size" or isinstance(vars(torch).get(name), torch.dtype)),
            module.partition(".")[0] == "pathlib" and name.endswith("Path"),
        )
        if not any(plain):
            raise pickle.UnpicklingError(f"its index names {module}.{name}")
        return super().find_class(module, name)


def _cause(error: CheckpointException) -> str:
    cause, _ = next(iter(error.failures.values()))
    return str(getattr(cause, "strerror", None) or cause)
