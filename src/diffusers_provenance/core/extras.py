"""Checks for the package's optional dependencies."""

from importlib.util import find_spec

from .errors import ProvenanceError


class MissingExtraError(ProvenanceError, ImportError):
    """An optional dependency is not installed. The message has the command that installs it."""


def require_extra(extra: str, *module_names: str) -> None:
    """Raise `MissingExtraError` with the command that installs `extra`, if one of `module_names` is missing."""
    if missing := [name for name in module_names if find_spec(name) is None]:
        remedy = f'in a clone of diffusers-provenance, run pip install ".[{extra}]"'
        raise MissingExtraError(f"this feature needs the {extra!r} extra ({', '.join(missing)}): {remedy}")
