"""Runs the app on the loopback interface, in this process or a child process, and calls its API."""

import os
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import httpx
lazy from gradio_client import Client, handle_file

lazy from diffusers_provenance.app.checking import DEFAULT_OPTIONS
lazy from diffusers_provenance.app.server import launch_app


def is_serving(url):
    try:
        return httpx.get(f"{url}/config", trust_env=False, timeout=60).is_success
    except httpx.TransportError:
        return False


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def launch_in_process(sources, options=None):
    with patch.dict(os.environ), launch_app(sources, "127.0.0.1", find_free_port(), options or DEFAULT_OPTIONS) as app:
        yield SimpleNamespace(url=app.local_url.rstrip("/"), upload_directory=Path(os.environ["GRADIO_TEMP_DIR"]))


@contextmanager
def run_server(command, directory, **variables):
    port = find_free_port()
    (directory / "tmp").mkdir()
    variables |= {"GRADIO_SERVER_NAME": "127.0.0.1", "GRADIO_SERVER_PORT": str(port), "TMPDIR": str(directory / "tmp")}
    url = f"http://127.0.0.1:{port}"
    with subprocess.Popen(command, cwd=directory, env=os.environ | variables) as process:
        try:
            while not is_serving(url):
                assert process.poll() is None
                time.sleep(0.2)
            yield url
        finally:
            process.kill()


def check_files(url, *files):
    return Client(url, verbose=False, analytics_enabled=False).predict(list(map(handle_file, files)), api_name="/check")
