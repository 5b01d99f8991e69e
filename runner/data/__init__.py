"""The built-in data sets. Their keys can be checked without importing torch.

Some parameters are no config keys, and are passed by the runner:

    classify     whether the task is the built-in classification, which needs classes from 0
    ignored      the label that the task leaves out (`task.ignore_index`)
    fractions    the shares to hold out for val and test

and `void_is_class` and `group_duplicates`, which are keys of the task and of the trainer.
"""

from typing import Any, Literal

from runner.schema.keys import Count, Flag, ListOf, Natural, OptionalText, Text

__all__ = [
    "arrays",
    "dataset_dict",
    "fashion_mnist",
    "image_folder",
    "mnist",
    "mnist1d",
    "table",
    "text",
    "text_stream",
]


def mnist1d() -> dict[str, Any]:
    """MNIST-1D (Greydanus and Kobak): 4,000 training and 1,000 test signals of length 40."""
    from runner.data.array_datasets import array_dataset
    from runner.data.builtin.mnist1d import mnist1d_arrays

    found = mnist1d_arrays()
    return {
        "train": array_dataset(found["x"], found["y"]),
        "test": array_dataset(found["x_test"], found["y_test"]),
    }


def fashion_mnist(path: OptionalText = None, url: OptionalText = None) -> dict[str, Any]:
    from runner.data.builtin.mnist import FASHION_MNIST, load

    return load(FASHION_MNIST, path, url)


def mnist(path: OptionalText = None, url: OptionalText = None) -> dict[str, Any]:
    from runner.data.builtin.mnist import MNIST, load

    return load(MNIST, path, url)


def arrays(
    path: Text,
    tokens: Flag | None = None,
    classify: bool = True,
    pixels: Flag | None = None,
    ignored: int = -100,
    void_is_class: bool = False,
) -> dict[str, Any]:
    from runner.data.builtin.arrays import load

    return load(path, tokens, pixels, classify, ignored, void_is_class)


def image_folder(
    path: Text, size: Count = 32, crop: Natural = 4, flip: Flag = True
) -> dict[str, Any]:
    from runner.data.builtin.image_folder import load

    return load(path, size, crop, flip)


def text(
    path: Text,
    context: Count = 64,
    dtype: Literal["uint8", "uint16", "uint32", "int32", "int64"] = "uint16",
    group_duplicates: bool = True,
) -> dict[str, Any]:
    from runner.data.builtin.text import load

    return load(path, context, dtype, group_duplicates)


def text_stream(path: Text, context: Count = 64, group_duplicates: bool = True) -> dict[str, Any]:
    from runner.data.builtin.text_stream import load

    return load(path, context, group_duplicates)


def table(
    path: Text,
    target: ListOf[Text],
    drop: ListOf[Text] = (),
    decimal: Literal[".", ","] | None = None,
    classify: bool = True,
    fractions: tuple[float, float] = (0.1, 0.1),
    ignored: int = -100,
    keep: ListOf[Text] = (),
    version: Literal[1, 2] = 2,
    void_is_class: bool = False,
    group_duplicates: bool = True,
) -> dict[str, Any]:
    from runner.data.builtin.table import load

    return load(
        path,
        target,
        drop=drop,
        keep=keep,
        decimal=decimal,
        version=version,
        classify=classify,
        fractions=fractions,
        ignored=ignored,
        void_is_class=void_is_class,
        group_duplicates=group_duplicates,
    )


def dataset_dict(
    path: Text,
    tokenizer: Text,
    columns: ListOf[Text] = ("text",),
    target: Text = "label",
    max_length: Count = 128,
    void_is_class: bool = False,
) -> dict[str, Any]:
    from runner.data.builtin.dataset_dict import load

    return load(path, tokenizer, columns, target, max_length, void_is_class)
