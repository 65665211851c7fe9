"""Downloads from and uploads to the Hugging Face Hub, independent of what a repository contains."""

from .download import pin_revision, pop_hub_options, resolve_directory
