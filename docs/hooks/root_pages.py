"""MkDocs hook that adds the repository's top-level Markdown files to the site."""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

SITE_PATHS = {"README.md": "index.md", "CHANGELOG.md": "CHANGELOG.md", "CONTRIBUTING.md": "CONTRIBUTING.md"}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Adds each of `SITE_PATHS`, with its links made relative to `docs/`."""
    for name, site_path in SITE_PATHS.items():
        text = (Path(config.docs_dir).parent / name).read_text(encoding="utf-8")
        files.append(File.generated(config, site_path, content=text.replace("](docs/", "](")))
    return files
