"""A wheel works outside the checkout, with only the base dependencies."""

import json
import os
import shutil
import subprocess
import sys

from .helpers.docs import REPOSITORY_ROOT
from .helpers.stored_formats import FORMAT_1

CHECK_SCRIPT = """
import json
import sys
from pathlib import Path

# With None in sys.modules, an import raises ModuleNotFoundError and find_spec returns None.
sys.modules.update(dict.fromkeys(["gradio", "datasets", "pyarrow", "pandas", "matplotlib"]))

import diffusers_provenance
from diffusers_provenance import Registry, WatermarkedLDMPipeline
from diffusers_provenance.publishing.space import plan_space_upload
from diffusers_provenance.quickstart.audio_model import load_pretrained_autoencoder
from diffusers_provenance.quickstart.image_model import load_pretrained_pipeline

fixtures = Path(sys.argv[1])
attribution = Registry.from_pretrained(fixtures / "registry").attribute(fixtures / "grey.png")
upload = plan_space_upload("acme/check", "acme/registry", "acme/v1", None, needs_token=False, private=False)
result = {
    "package_file": diffusers_provenance.__file__,
    "concepts": [match.name for match in attribution.concepts],
    "labels": WatermarkedLDMPipeline.from_pretrained(fixtures / "promark-model").labels,
    "latent_channels": load_pretrained_autoencoder().config.latent_channels,
    "sample_size": load_pretrained_pipeline().unet.config.sample_size,
    "space_files": list(upload.get_file_sizes()),
}
print(json.dumps(result))
"""


def test_a_wheel_contains_its_data_files_and_works_without_the_extras(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(build, cwd=REPOSITORY_ROOT, check=True)
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), tmp_path / "site", "zip")
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    command = [sys.executable, "-c", CHECK_SCRIPT, FORMAT_1]
    result = json.loads(subprocess.check_output(command, cwd=tmp_path, env=environment))
    assert result["package_file"].startswith(str(tmp_path))
    assert (result["concepts"], result["labels"]) == (["bo"], ["hills", "planets", "towers"])
    assert (result["latent_channels"], result["sample_size"]) == (8, 32)
    assert {"app.py", "README.md", "diffusers_provenance/templates/results.html"} <= set(result["space_files"])
