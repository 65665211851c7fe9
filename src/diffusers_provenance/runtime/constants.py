"""Constant tensors, which are computed on the CPU so that every device gets the same values, and cached per device."""

from collections.abc import Callable, Hashable
from functools import lru_cache

import torch
from torch import Tensor

from .devices import CPU


class CachedConstant:
    """A cached function that returns a tensor. A call returns it on the CPU. Callers must not modify it."""

    def __init__(self, factory: Callable[..., Tensor], cache_size: int) -> None:
        self._factory, self._get_tensor = factory, lru_cache(cache_size)(self._create_tensor)

    def _create_tensor(self, device: torch.device, dtype: torch.dtype | None, *arguments: Hashable) -> Tensor:
        # The tensor outlives the inference mode, autocast state and default device of its first caller.
        with torch.inference_mode(False), torch.autocast("cpu", enabled=False), CPU:
            tensor = self._factory(*arguments)
            return tensor.to(device, dtype if tensor.is_floating_point() else None)

    def __call__(self, *arguments: Hashable) -> Tensor:
        """Return the tensor for `arguments` on the CPU."""
        return self._get_tensor(CPU, None, *arguments)

    def get_on_device(self, reference: Tensor, *arguments: Hashable) -> Tensor:
        """Return the tensor on the device of `reference` and, if it is real floating point, in its precision."""
        return self._get_tensor(reference.device, reference.dtype.to_real(), *arguments)


def cache_constant(cache_size: int = 8) -> Callable[[Callable[..., Tensor]], CachedConstant]:
    """Cache a function's result for up to `cache_size` combinations of arguments, device and precision."""
    return lambda factory: CachedConstant(factory, cache_size)
