"""The web app that checks uploads. Importing it without the `app` extra raises an error with the install command."""

from ..core import require_extra

require_extra("app", "gradio")

from .server import serve, serve_sources  # noqa: E402

__all__ = ["serve", "serve_sources"]
