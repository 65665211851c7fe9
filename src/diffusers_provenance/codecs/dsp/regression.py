"""The linear regression that fits filters to an autoencoder."""

import torch
from torch import Tensor


def fit_ridge(inputs: Tensor, outputs: Tensor, ridge: float) -> Tensor:
    """Return the weights `(outputs, inputs)` that best map each row of `inputs` to that of `outputs`, on the CPU.

    `ridge` is relative to the mean energy of an input.
    """
    x, y = inputs.double().cpu(), outputs.double().cpu()
    gram = x.T @ x
    weights: Tensor = torch.linalg.solve(gram + (ridge * gram.diag().mean() + 1e-12) * torch.eye(len(gram)), x.T @ y)
    return weights.T.float()
