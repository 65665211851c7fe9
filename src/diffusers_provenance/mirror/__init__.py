"""Convex sets and their mirror maps. Each map is a bijection from a set's interior to an unconstrained dual space."""

from collections.abc import Mapping
from typing import Any

from ..core import ProvenanceError
from .ball import Ball
from .base import Constraint
from .cube import Cube
from .polytope import Polytope
from .product import Product
from .simplex import Simplex

__all__ = ["Ball", "Constraint", "Cube", "Polytope", "Product", "Simplex", "from_settings"]

_CLASSES = {"ball": Ball, "simplex": Simplex, "cube": Cube, "polytope": Polytope, "product": Product}


def from_settings(settings: Mapping[str, Any]) -> Constraint:
    """Create a constraint from its serialized form.

    Args:
        settings: The result of `Constraint.settings`: a `kind`, and the arguments of that class.

    Returns:
        An equivalent constraint.

    Raises:
        ProvenanceError: If `kind` is unknown or an argument is invalid.

    Example:
        ```python
        from diffusers_provenance.mirror import from_settings

        ball = from_settings({"kind": "ball", "radius": 2.0})
        ```
    """
    try:
        fields = dict(settings)
        if "parts" in fields:
            fields["parts"] = [from_settings(part) for part in fields["parts"]]
        return _CLASSES[fields.pop("kind")](**fields)
    except (KeyError, TypeError, ValueError) as error:
        raise ProvenanceError(f"invalid constraint settings: {error}") from None
