"""Small networks for images."""

from torch import Tensor, nn

from runner.base.errors import ConfigError


class ChannelsFirst(nn.Module):
    """Takes (height, width), (channels, height, width) or (height, width, channels)."""

    def __init__(self, model: str, shape: tuple[int, ...], axis: str | None) -> None:
        super().__init__()
        self.last = len(shape) == 3 and (axis == "last" if axis else shape[2] <= 4 < shape[0])
        self.shape = (shape[2], *shape[:2]) if self.last else (1, *shape)[-3:]
        if len(shape) not in (2, 3) or min(self.shape[1:]) < 4:
            raise ConfigError(
                f"model={model} takes images of shape (channels, height, width), at least 4 by 4, "
                f"but the data's inputs have shape {tuple(shape)}.",
                "Use model=mlp, which takes any shape, or your own (model._target_=...).",
            )

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 3, 1, 2) if self.last else x.reshape(-1, *self.shape)


def two_blocks(shape: tuple[int, ...], classes: int, channels: int, axis: str | None) -> nn.Module:
    """Convolution and pooling twice, then two linear layers."""
    images = ChannelsFirst("cnn", shape, axis)
    inputs, height, width = images.shape
    return nn.Sequential(
        images,
        *(nn.Conv2d(inputs, channels, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(channels, 2 * channels, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()),
        nn.Flatten(),
        nn.Linear(2 * channels * (height // 4) * (width // 4), 128),
        nn.ReLU(),
        nn.Linear(128, classes),
    )


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            _normed(inputs, outputs, 3, stride), nn.ReLU(), _normed(outputs, outputs, 3, 1)
        )
        self.skip = nn.Identity() if inputs == outputs else _normed(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.relu(self.body(x) + self.skip(x))


def resnet(
    shape: tuple[int, ...], classes: int, channels: int, blocks: int, axis: str | None
) -> nn.Module:
    """He et al.'s network for CIFAR: three stages, each twice as wide and half as large."""
    images = ChannelsFirst("resnet", shape, axis)
    layers = [images, _normed(images.shape[0], channels, 3, 1), nn.ReLU()]
    width = channels
    for stage in range(3):
        for _ in range(blocks):
            wider = channels * 2**stage
            layers.append(Residual(width, wider, stride=wider // width))
            width = wider
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, classes))


def _normed(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))
