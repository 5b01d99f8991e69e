"""The built-in data sets. Their keys can be checked without importing torch.

`classify` and `ignored` are passed by the runner: whether the task is ours, and needs classes
numbered from 0, and the label that it leaves out.
"""

from typing import Annotated, Any

from runner.schema.keys import Count, Flag, Natural, OptionalText, Text, choice, flag, optional

__all__ = ["arrays", "fashion_mnist", "image_folder", "mnist", "mnist1d", "text"]

_Maybe = Annotated[bool | None, optional(flag)]


def mnist1d() -> dict[str, Any]:
    """MNIST-1D (Greydanus and Kobak): 4,000 training and 1,000 test signals of length 40."""
    from runner.data.generated import mnist1d_arrays
    from runner.data.pairs import pairs

    found = mnist1d_arrays()
    return {"train": pairs(found["x"], found["y"]), "test": pairs(found["x_test"], found["y_test"])}


def fashion_mnist(path: OptionalText = None, url: OptionalText = None) -> dict[str, Any]:
    from runner.data.idx import FASHION_MNIST, load

    return load(FASHION_MNIST, path, url)


def mnist(path: OptionalText = None, url: OptionalText = None) -> dict[str, Any]:
    from runner.data.idx import MNIST, load

    return load(MNIST, path, url)


def arrays(
    path: Text,
    tokens: _Maybe = None,
    classify: bool = True,
    pixels: _Maybe = None,
    ignored: int = -100,
) -> dict[str, Any]:
    from runner.data.numpy_files import load

    return load(path, tokens, pixels, classify, ignored)


def image_folder(
    path: Text, size: Count = 32, crop: Natural = 4, flip: Flag = True
) -> dict[str, Any]:
    from runner.data.image_files import load

    return load(path, size, crop, flip)


def text(
    path: Text,
    context: Count = 64,
    dtype: Annotated[str, choice("uint8", "uint16", "uint32", "int32", "int64")] = "uint16",
) -> dict[str, Any]:
    from runner.data.tokens import load

    return load(path, context, dtype)
