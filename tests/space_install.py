"""Builds and starts a published Space without Docker: `python -m tests.space_install` (minutes; needs a package index).

It publishes to the loopback Hub, runs the uploaded Dockerfile's instructions in a temporary directory, and checks
marked files with the app. The base image and the instructions that run as root are not exercised.
"""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from .helpers import fake_hub
from .helpers.app_process import check_files, run_server

FIXTURES = Path(__file__).parent / "fixtures" / "format1"
EXPECTED = {"latent-registry": ("latent.png", "bo"), "dualmark-registry": ("dualmark.mp3", "harp")}


def run_dockerfile(context, app_directory, build_arguments):
    """Run the instructions that follow `USER`, and return the command and the environment of the container."""
    lines = [line for line in (context / "Dockerfile").read_text().splitlines() if line and not line.startswith("#")]
    instructions = [line.split(maxsplit=1) for line in lines]
    assert instructions[0] == ["FROM", f"python:{sys.version_info.major}.{sys.version_info.minor}-slim"]
    environment, command = {}, None
    for keyword, value in instructions[instructions.index(["USER", "user"]) + 1 :]:
        print(keyword, value, flush=True)
        match keyword:
            case "ARG" | "ENV":
                environment |= dict(pair.split("=", 1) for pair in shlex.split(value)) | build_arguments
            case "COPY":
                _, source, destination = shlex.split(value)
                if (context / source).is_dir():
                    shutil.copytree(context / source, app_directory / destination, dirs_exist_ok=True)
                else:
                    shutil.copy(context / source, app_directory / destination)
            case "RUN":
                subprocess.run(value, shell=True, check=True, cwd=app_directory, env=os.environ | environment)
            case "CMD":
                command = json.loads(value)
            case _:
                assert keyword in ("WORKDIR", "EXPOSE"), f"unsupported instruction {keyword}"
    return command, environment


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch-index-url", help="replaces the Dockerfile's index of CPU builds")
    index_url = parser.parse_args().torch_index_url
    hub = fake_hub.start()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        os.environ.pop("PYTHONPATH", None)
        os.environ.pop("HF_TOKEN", None)
        os.environ.update(HF_ENDPOINT=hub.url, HF_HOME=str(directory / "hub-cache"), HF_HUB_DISABLE_TELEMETRY="1")
        os.environ.update(HF_HUB_ETAG_TIMEOUT="60", HF_HUB_OFFLINE="0")  # replace the settings for the real Hub
        for registry in EXPECTED:
            command = [sys.executable, "-m", "diffusers_provenance", "publish", FIXTURES / registry, f"acme/{registry}"]
            tokens = {"HF_TOKEN": fake_hub.TOKEN, "REGISTRY_TOKEN": hub.create_read_token(f"acme/{registry}")}
            subprocess.run([*command, "--space", "acme/check"], check=True, env=os.environ | tokens)
        space = hub.repos["spaces/acme/check"]
        space.export_files(directory / "context")
        (app_directory := directory / "app").mkdir()
        build_arguments = {"TORCH_INDEX_URL": index_url} if index_url else {}
        command, environment = run_dockerfile(directory / "context", app_directory, build_arguments)
        subprocess.run([".venv/bin/pip", "check"], check=True, cwd=app_directory)
        with run_server(command, app_directory, **environment | space.secrets) as url:
            results = check_files(url, *(FIXTURES / file for file, _ in EXPECTED.values()))
    actual = [(result["file"], *(concept["name"] for concept in result["concepts"])) for result in results]
    assert actual == list(EXPECTED.values()), results
    print("The Space installed, started and attributed", actual)


if __name__ == "__main__":
    main()
