"""The built-in data sets. Their keys can be checked without importing torch."""

from typing import Any

__all__ = ["mnist1d"]


def mnist1d() -> dict[str, Any]:
    """MNIST-1D (Greydanus and Kobak): 4,000 training and 1,000 test signals of length 40."""
    import torch
    from torch.utils.data import TensorDataset

    from runner.data.generated import mnist1d_arrays

    arrays = {name: torch.from_numpy(array) for name, array in mnist1d_arrays().items()}
    return {
        "train": TensorDataset(arrays["x"], arrays["y"]),
        "test": TensorDataset(arrays["x_test"], arrays["y_test"]),
    }
