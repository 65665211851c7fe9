"""Reads a safety checker's results from a pipeline's output."""

from typing import Any

import numpy as np


def get_flagged_indices(output: Any) -> set[int]:
    """The batch indices that a field such as `nsfw_content_detected` flags. `output` may be a tuple.

    A tuple has no field names, so the flags are identified by their type: a list of booleans.
    """
    fields = output if isinstance(output, tuple) else vars(output).values()
    lists = [field for field in fields if isinstance(field, list)]
    return {index for flags in lists for index, flag in enumerate(flags) if isinstance(flag, bool | np.bool_) and flag}
