"""Makes the default arguments of a stock pipeline's call match the model's training."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

# The trained size in pixels or samples, in a transformer's config. Its `sample_size` may scale position embeddings.
SAMPLE_SHAPE_KEY = "_sample_shape"


def apply_training_defaults(call: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a stock `__call__`, keeping its signature. The arguments that the caller passes take precedence."""
    signature = inspect.signature(call)

    @wraps(call)
    def call_with_defaults(self: Any, *args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(self, *args, **kwargs)
        defaults = self._get_call_defaults(bound.arguments)
        for name in defaults.keys() & signature.parameters.keys():
            if bound.arguments.get(name) is None:
                bound.arguments[name] = defaults[name]
        return call(*bound.args, **bound.kwargs)

    return call_with_defaults
