"""The Space that `provenance publish --space` deploys. With no `registries.json` beside it, it starts on a demo."""

import os
from pathlib import Path

from diffusers_provenance.app import serve_sources
from diffusers_provenance.app.catalog import read_space_sources

serve_sources(read_space_sources(Path(__file__).parent), host=os.environ.get("GRADIO_SERVER_NAME", "127.0.0.1"))
