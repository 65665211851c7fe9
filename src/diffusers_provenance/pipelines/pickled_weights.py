"""Instructions that convert pickled weights to safetensors. This package never unpickles a file itself."""

import json
import shlex
from pathlib import Path

from ..core import PathLike

PICKLE_SUFFIXES = (".bin", ".ckpt", ".pt", ".pth")


def describe_file_conversion(path: PathLike, repo_id: str | None = None, revision: str | None = None) -> str:
    """Return the instruction for a single file. `path` is local, or else relative to the Hub repository `repo_id`."""
    output_path = Path(Path(path).name if repo_id else path).with_suffix(".safetensors")
    imports, source = "import torch, safetensors.torch", _quote_string(path)
    if repo_id:
        imports += ", huggingface_hub"
        source = f"huggingface_hub.hf_hub_download({_quote_string(repo_id)}, {source}{_format_options(revision)})"
    statements = [
        imports,
        f'c = torch.load({source}, "cpu", weights_only=True)',
        'c = {k: v.contiguous().clone() for k, v in c.get("state_dict", c).items() if torch.is_tensor(v)}',
        f"safetensors.torch.save_file(c, {_quote_string(output_path)})",
    ]
    return _format_instruction(statements, output_path)


def describe_model_conversion(name: PathLike, class_name: str, revision: str | None, variant: str | None) -> str:
    """Return the instruction for a directory or a Hub id in Diffusers' layout, which `class_name` loads."""
    output_path = f"{Path(name).resolve().name}-safetensors"
    model = f"diffusers.{class_name}.from_pretrained({_quote_string(name)}{_format_options(revision, variant)})"
    statements = ["import diffusers", f"{model}.save_pretrained({_quote_string(output_path)})"]
    return _format_instruction(statements, output_path)


def _quote_string(value: PathLike) -> str:
    """Return a Python literal in double quotes, which needs no escaping inside the shell's single quotes."""
    return json.dumps(str(value), ensure_ascii=False)


def _format_options(revision: str | None, variant: str | None = None) -> str:
    options = {"revision": revision, "variant": variant}
    return "".join(f", {name}={_quote_string(value)}" for name, value in options.items() if value)


def _format_instruction(statements: list[str], output_path: PathLike) -> str:
    command = shlex.join(["python", "-c", "; ".join(statements)])
    return f"If you trust the source, run this command, and then load {output_path}:\n{command}"
