"""Choosing a device, and putting models and batches on it."""

import copy
import os
import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from runner.base import ranks
from runner.base.console import count
from runner.base.errors import ConfigError, RunnerError
from runner.base.malloc_tuning import keep_freed_memory
from runner.config.sections import TrainerKeys
from runner.data.splits import Data

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Placement:
    """A run's device and precision."""

    device: torch.device
    trainer: TrainerKeys

    @property
    def precision(self) -> str:
        return self.trainer.precision

    @property
    def name(self) -> str:
        if self.device.type == "cuda":
            return f"cuda ({torch.cuda.get_device_name(self.device)})"
        return str(self.device)

    @property
    def is_async(self) -> bool:
        """Whether the device runs kernels asynchronously, so that reading a value waits for it."""
        return self.device.type == "cuda"

    def autocast(self) -> AbstractContextManager[Any]:
        dtype = _AUTOCAST.get(self.precision)
        return torch.autocast(self.device.type, dtype) if dtype else nullcontext()

    @contextmanager
    def configured(self) -> Iterator[None]:
        """Set torch's global switches for one run, and explain running out of memory."""
        trainer, cudnn, matmul = self.trainer, torch.backends.cudnn, torch.backends.cuda.matmul
        # Write allow_tf32, which sets both of torch's interfaces, but read fp32_precision: reading
        # allow_tf32 raises once a user's code has set fp32_precision.
        convolutions: Any = cudnn.conv  # type: ignore[attr-defined]
        before = matmul.fp32_precision == "tf32", convolutions.fp32_precision == "tf32"
        matmul.allow_tf32 = cudnn.allow_tf32 = trainer.tf32
        switched = trainer.deterministic and not torch.are_deterministic_algorithms_enabled()
        if switched:
            torch.use_deterministic_algorithms(True)
        if self.device.type == "cpu":
            keep_freed_memory()
        try:
            with _using_gpu(self.device) if self.device.type == "cuda" else nullcontext():
                yield
        except torch.OutOfMemoryError:
            raise _out_of_memory(self) from None
        finally:
            matmul.allow_tf32, cudnn.allow_tf32 = before
            if switched:
                torch.use_deterministic_algorithms(False)

    def peak_memory(self) -> int | None:
        """In bytes: the run's tensors on a GPU, or the whole process on a CPU."""
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device)
        if sys.platform == "win32":
            return None
        import resource

        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit

    def free_memory(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0] if self.device.type == "cuda" else 0

    def data(self, data: Data) -> Data:
        # Most of the memory is left for the model.
        return data if self.device.type == "cpu" else data.on(self.device, self.free_memory() // 4)

    def cast(self, module: torch.nn.Module) -> torch.nn.Module:
        return module.double() if self.precision == "fp64" else module

    def module(self, module: torch.nn.Module) -> torch.nn.Module:
        return self.cast(module).to(self.device)

    def batch(self, batch: Any) -> Any:
        return map_tensors(self._tensor, batch)

    def _tensor(self, tensor: Any) -> Any:
        if not isinstance(tensor, torch.Tensor):
            return tensor.to(self.device)
        dtype = tensor.dtype
        if self.precision == "fp64" and tensor.is_floating_point():
            dtype = torch.float64
        elif dtype == torch.float64:
            # NumPy's default, which a model's float32 weights would refuse.
            dtype = torch.float32
        if tensor.device == self.device:
            return tensor if dtype == tensor.dtype else tensor.to(dtype)
        return self.send(tensor).to(dtype)

    def send(self, tensor: torch.Tensor) -> torch.Tensor:
        # From pinned memory the copy is queued, and the host goes on to the next batch.
        if tensor.is_cpu and self.is_async and not tensor.is_sparse:
            # An expanded tensor cannot be pinned.
            tensor = (tensor.contiguous() if 0 in tensor.stride() else tensor).pin_memory()
        return tensor.to(self.device, non_blocking=self.is_async)


@contextmanager
def _using_gpu(device: torch.device) -> Iterator[None]:
    """Make it the current device. Afterwards its generator is as the caller had left it."""
    torch.cuda.set_device(device)
    torch.cuda.reset_peak_memory_stats(device)
    generator = torch.cuda.default_generators[device.index]
    state = generator.get_state()
    try:
        # With one GPU, autograd's own thread adds only a hand-over in each backward pass.
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        # After a device-side assert this fails too, and would hide where that came from.
        with suppress(RuntimeError):
            generator.set_state(state)


def _out_of_memory(placement: Placement) -> RunnerError:
    size = placement.trainer.batch_size
    problem = f"{placement.name} ran out of memory at trainer.batch_size={size}."
    if size == 1:
        return RunnerError(problem, "Try trainer.precision=bf16, or a smaller model.")
    # Divide the batch size exactly, so that an update keeps its examples.
    factor = next(n for n in range(2, size + 1) if size % n == 0)
    accumulation = placement.trainer.gradient_accumulation_steps * factor
    return RunnerError(
        problem,
        f"The same updates take less with trainer.batch_size={size // factor} "
        f"trainer.gradient_accumulation_steps={accumulation}.",
    )


def cuda_is_broken() -> bool:
    """Whether CUDA fails in this process from now on, as it does after a device-side assert."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


def gpu_count() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def place(trainer: TrainerKeys, gpu: int = 0) -> Placement:
    """Choose the device: GPU number `gpu`, unless trainer.device names another.

    This makes no CUDA context, which would take memory from the GPU until the process ends.
    """
    available = 0 if trainer.device == "cpu" else gpu_count()
    if trainer.device in ("cpu", "auto") and not available:
        return Placement(torch.device("cpu"), trainer)
    if ":" in trainer.device and ranks.local_size() > 1:
        raise ConfigError(
            f"trainer.device={trainer.device} would put every process on one GPU.",
            "Use trainer.device=cuda, and choose the GPUs with CUDA_VISIBLE_DEVICES.",
        )
    index = int(trainer.device.partition(":")[2] or gpu)
    if index >= available:
        found = count(available, "GPU") if available else "no GPU"
        raise ConfigError(
            f"trainer.device={trainer.device} needs GPU {index}, but torch {torch.__version__} "
            f"finds {found}.",
            "Use trainer.device=cpu, or at most one process for each GPU.",
        )
    if trainer.deterministic:
        # cuBLAS reads this when it starts.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    return Placement(torch.device("cuda", index), trainer)


def tensors_in(value: Any) -> list[Any]:
    found: list[Any] = []
    map_tensors(found.append, value)
    return found


def map_tensors(change: Callable[[Any], Any], value: Any) -> Any:
    """`value` with `change` applied to each tensor, and to each other object with a `to`."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, PackedSequence):
        # Its `batch_sizes` must stay on the CPU.
        data, sizes, *orders = value
        return PackedSequence(change(data), sizes, *map_tensors(change, orders))
    if isinstance(value, list | tuple):
        items = [map_tensors(change, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping):
        changed = copy.copy(value) if isinstance(value, MutableMapping) else {}
        changed.update({key: map_tensors(change, item) for key, item in value.items()})
        return changed
    if hasattr(value, "to"):
        return change(value)
    if is_dataclass(value) and not isinstance(value, type):
        value = copy.copy(value)
        for field in fields(value):
            object.__setattr__(value, field.name, map_tensors(change, getattr(value, field.name)))
    return value
