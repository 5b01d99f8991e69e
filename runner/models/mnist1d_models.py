"""The four architectures of Greydanus and Kobak, "Scaling Down Deep Learning with MNIST-1D"."""

from torch import Tensor, nn

from runner.base.errors import ConfigError


class Linear(nn.Module):
    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.head = nn.Linear(features, classes)

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.head(_flat(x, self.head))
        return logits


class MLP(nn.Module):
    """Two hidden layers, with a skip around the second."""

    def __init__(self, features: int, classes: int, hidden: int) -> None:
        super().__init__()
        self.stem = nn.Linear(features, hidden)
        self.middle = nn.Linear(hidden, hidden)
        self.head = nn.Linear(hidden, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(_flat(x, self.head)).relu()
        logits: Tensor = self.head(x + self.middle(x).relu())
        return logits


class CNN(nn.Module):
    """Three convolutions of stride 2, then a linear layer."""

    def __init__(
        self, shape: tuple[int, ...], classes: int, channels: int, axis: str | None
    ) -> None:
        super().__init__()
        self.signal = _Signal("cnn", shape, axis, shortest=3)
        inputs, length = self.signal.shape
        self.convolutions = nn.ModuleList()
        for kernel in (5, 3, 3):
            self.convolutions.append(nn.Conv1d(inputs, channels, kernel, stride=2, padding=1))
            inputs, length = channels, (length + 2 - kernel) // 2 + 1
        self.head = nn.Linear(channels * length, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.signal.channels_first(x)
        for convolution in self.convolutions:
            x = convolution(x).relu()
        logits: Tensor = self.head(x.flatten(1))
        return logits


class GRU(nn.Module):
    """A bidirectional GRU whose outputs at all positions go to a linear layer."""

    def __init__(self, shape: tuple[int, ...], classes: int, hidden: int, axis: str | None) -> None:
        super().__init__()
        self.signal = _Signal("gru", shape, axis, shortest=1)
        inputs, length = self.signal.shape
        self.gru = nn.GRU(inputs, hidden, batch_first=True, bidirectional=True)
        self.head = nn.Linear(2 * hidden * length, classes)

    def forward(self, x: Tensor) -> Tensor:
        outputs, _ = self.gru(self.signal.channels_first(x).transpose(1, 2))
        logits: Tensor = self.head(outputs.flatten(1))
        return logits


def _flat(x: Tensor, like: nn.Linear) -> Tensor:
    x = x if x.ndim == 2 else x.reshape(len(x), -1)
    return x if x.is_floating_point() else x.to(like.weight.dtype)


class _Signal:
    def __init__(self, model: str, shape: tuple[int, ...], axis: str | None, shortest: int) -> None:
        self._last = axis == "last" and len(shape) == 2
        # Channels and length.
        self.shape = shape[::-1] if self._last else (1, *shape)[-2:]
        if len(shape) not in (1, 2) or self.shape[1] < shortest:
            raise ConfigError(
                f"model={model} takes inputs of shape (length,) or (channels, length), at least "
                f"{shortest} long, but the data's have shape {tuple(shape)}.",
                "Use model=mlp, which takes any shape, or your own (model._target_=...).",
            )

    def channels_first(self, x: Tensor) -> Tensor:
        return x.transpose(1, 2) if self._last else x.reshape(-1, *self.shape)
