"""The Cartesian product of constraints."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..core import ProvenanceError
from .base import Constraint, Settings


class Product(Constraint):
    """A Cartesian product, in which `parts[i]` constrains the next `sizes[i]` coordinates.

    Each block of coordinates is mapped by its own constraint, and the blocks' log-determinants are summed.

    Args:
        parts: The constraint of each block.
        sizes: The number of primal coordinates in each block.

    Raises:
        ProvenanceError: Unless there is one positive size for each part.

    Example:
        ```python
        import torch
        from diffusers_provenance.mirror import Cube, Product, Simplex

        recipe = Product([Simplex(complete=True), Cube(150, 250)], sizes=[3, 1])  # three fractions, a temperature
        assert recipe.to_primal(torch.randn(5, 3)).shape == (5, 4)
        ```
    """

    def __init__(self, parts: Sequence[Constraint], sizes: Sequence[int]) -> None:
        self.parts, self.sizes = list(parts), list(sizes)
        if not self.parts or len(self.parts) != len(self.sizes) or min(self.sizes) < 1:
            raise ProvenanceError(f"a product needs a positive size for each of its {len(parts)} parts, got {sizes}")
        self._dual_sizes = [part.dual_size(size) for part, size in zip(self.parts, self.sizes, strict=True)]

    def settings(self) -> Settings:
        """Return the arguments for `from_settings`."""
        return {"kind": "product", "parts": [part.settings() for part in self.parts], "sizes": self.sizes}

    def dual_size(self, size: int) -> int:
        """Return the number of dual coordinates for points with `size` coordinates."""
        return sum(self._dual_sizes)

    def split_blocks(self, size: int) -> list[tuple[Constraint, int]]:
        """Return the independent factors of all parts, each with its size."""
        parts = self._split_rows(torch.empty(0, size), self.sizes)
        return [block for part, rows in parts for block in part.split_blocks(rows.shape[1])]

    def _split_rows(self, rows: Tensor, sizes: list[int]) -> Iterator[tuple[Constraint, Tensor]]:
        if rows.shape[1] != sum(sizes):
            raise ProvenanceError(f"the product has {sum(sizes)} coordinates, and the points {rows.shape[1]}")
        return zip(self.parts, rows.split(sizes, dim=1), strict=True)

    def _excess(self, x: Tensor) -> Tensor:
        return torch.stack([part._excess(block) for part, block in self._split_rows(x, self.sizes)]).amax(dim=0)

    def _to_dual(self, x: Tensor) -> Tensor:
        return torch.cat([part._to_dual(block) for part, block in self._split_rows(x, self.sizes)], dim=1)

    def _to_primal(self, y: Tensor, eps: float, tiny: float) -> Tensor:
        blocks = self._split_rows(y, self._dual_sizes)
        return torch.cat([part._to_primal(block, eps, tiny) for part, block in blocks], dim=1)

    def _log_det(self, y: Tensor) -> Tensor:
        return torch.stack([part._log_det(block) for part, block in self._split_rows(y, self._dual_sizes)]).sum(0)

    def _interior(self, x: Tensor, margin: Tensor) -> Tensor:
        return torch.cat([part._interior(block, margin) for part, block in self._split_rows(x, self.sizes)], dim=1)

    def _snapped(self, x: Tensor, margin: float) -> Tensor:
        return torch.cat([part._snapped(block, margin) for part, block in self._split_rows(x, self.sizes)], dim=1)
