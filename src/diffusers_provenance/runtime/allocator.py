"""Lets the C allocator reuse the memory of freed tensors."""

from functools import cache

import numpy as np

_BLOCK_BYTE_COUNT = 31 << 20  # glibc adapts to blocks of up to 32 MiB


@cache
def raise_mmap_threshold() -> None:
    """Allocate and free one large block, whose pages are never touched.

    glibc returns a freed block to the kernel unless it has freed a larger one before (the dynamic `M_MMAP_THRESHOLD` of
    `mallopt(3)`). The page faults of the temporary tensors then take a fifth of a search or of a small model's step.
    """
    np.empty(_BLOCK_BYTE_COUNT, np.uint8)
