"""The Gradio app, and the settings that make it safe to expose."""

import ipaddress
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import gradio as gr
import torch
from gradio import route_utils

from ..core import PathLike, ProvenanceError
from ..core.cpu_contention import limit_spin_waiting
from ..credentials import Signer
from ..outputs.log import OutputLog
from ..reporting.templating import PACKAGE_DIRECTORY, render_template
from ..runtime import map_ordered
from .catalog import Catalog, RegistrySource
from .checking import DEFAULT_OPTIONS, CheckedFile, CheckOptions, check_file
from .loading import CatalogLoader
from .page import render_guide, render_introduction, render_notice, render_results
from .uploads import UploadParser, consume_uploads
lazy from .demo import create_demo

_MAX_QUEUE_SIZE = 32
# On a phone the results start below the screen's edge. They are rendered after the event that returns them.
_SCROLL_TO_RESULTS = """() => void setTimeout(() => {
  document.querySelector("#results :is(h2, h3)")?.scrollIntoView({block: "center"});
}, 100)"""


def _create_file_input() -> gr.File:
    """Use a `File`, since an `Image` or an `Audio` component would re-encode the upload."""
    files = gr.File(label="Files to check", file_count="multiple", height=150, elem_id="upload")

    async def reject_url(path: str) -> str:
        # Gradio would download a URL, whatever its size.
        if "://" in path:
            raise gr.Error("Upload the file itself; links are not followed.", print_exception=False)
        return path

    files.async_move_resource_to_block_cache = reject_url
    files._process_single_file = lambda file: file.path  # Gradio's version leaks an empty file on each call
    return files


def _build_app(
    load_catalog: Callable[[], Catalog], upload_directory: Path, examples: Mapping[str, Path], options: CheckOptions
) -> gr.Blocks:
    def check_uploads(names: list[str] | None, catalog: Catalog) -> list[CheckedFile]:
        with consume_uploads(names or (), upload_directory) as paths:
            return list(map_ordered(partial(check_file, catalog, options=options), paths))

    def render_descriptions(catalog: Catalog) -> tuple[str, str]:
        return render_introduction(catalog), render_guide(catalog)

    def render_uploads(names: list[str] | None) -> tuple[str, None, str, str]:
        catalog = load_catalog()
        try:
            results = render_results(check_uploads(names, catalog), catalog)
        except ProvenanceError as error:
            results = render_notice("Nothing was checked", str(error))
        return results, None, *render_descriptions(catalog)

    def render_example(file: Path) -> str:
        catalog = load_catalog()
        return render_results([check_file(catalog, file, options)], catalog)

    def check_files(files: list[str] | None) -> list[dict[str, Any]]:
        """Check images, audio or videos for watermarks.

        Returns one object for each file, in order, with its `verdict` (attributed, model-only, not-found or error),
        `model`, `concepts`, and `chance_below`: an upper bound on the p-value.
        """
        try:
            return [checked.result for checked in check_uploads(files, load_catalog())]
        except ProvenanceError as error:
            raise gr.Error(str(error), print_exception=False) from None

    introduction_html, guide_html = render_descriptions(load_catalog())
    # Files that are uploaded and never checked are deleted after ten minutes.
    with gr.Blocks(title="Provenance check", analytics_enabled=False, delete_cache=(60, 600)) as app:
        introduction = gr.HTML(introduction_html, elem_id="introduction", elem_classes="page")
        files = _create_file_input()
        with gr.Row(visible=bool(examples)):
            buttons = [(gr.Button(label, size="sm", min_width=140), file) for label, file in examples.items()]
        clear = gr.Button("Clear", size="sm", elem_id="clear")
        page = gr.HTML(elem_id="results", elem_classes="page")
        guide = gr.HTML(guide_html, elem_id="guide", elem_classes="page")
        # It runs in the browser, so it also works while the server is busy or unreachable.
        reset: dict[str, Any] = {"fn": None, "outputs": [page, files], "js": "() => ['', null]"}
        clear.click(**reset)
        queued: dict[str, Any] = {"concurrency_id": "check", "concurrency_limit": min(torch.get_num_threads(), 4)}
        private = queued | {"api_visibility": "undocumented", "show_progress_on": files}
        silent: dict[str, Any] = {"api_visibility": "undocumented", "show_progress": "hidden"}
        app.load(lambda: render_descriptions(load_catalog()), None, [introduction, guide], **silent)
        outputs = [page, files, introduction, guide]
        events = [files.upload(render_uploads, files, outputs, trigger_mode="multiple", **private)]
        events += [button.click(lambda x=file: render_example(x), None, page, **private) for button, file in buttons]
        for event in events:
            event.success(None, js=_SCROLL_TO_RESULTS)
            event.failure(**reset)
        gr.Button(visible=False).click(check_files, files, gr.JSON(visible=False), api_name="check", **queued)
    return app.queue(max_size=_MAX_QUEUE_SIZE, api_open=False)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def serve(
    names: Sequence[PathLike] = (),
    *,
    host: str = "127.0.0.1",
    port: int | None = None,
    token: str | None = None,
    anchors: str | None = None,
    concept_details: bool | None = None,
    output_log: OutputLog | None = None,
    signer: Signer | None = None,
) -> None:
    """Run the web app and its `/check` API until interrupted. It needs the `app` extra.

    A registry that cannot be loaded is skipped with a warning, and the page names its model as unchecked. A
    republished registry is reloaded.

    Args:
        names: Registry directories or Hub ids. With none, the app serves a demo with temporary keys.
        host: The address to listen on.
        port: The port. By default `GRADIO_SERVER_PORT`, or the first free port from 7860.
        token: A Hub token that can read the registries.
        anchors: Trusted root certificates for C2PA manifests, as PEM text.
        concept_details: Whether every visitor sees the concepts' owners, licences and URLs, and the id and time of a
            matched output. By default only if `host` is a loopback address, so pass `False` behind a reverse proxy.
        output_log: Tells a logged output from other content that carries a copy of its watermark.
        signer: Signs each result, which visitors can download and check with `provenance verify`.

    Raises:
        ProvenanceError: If none of `names` can be loaded.

    Example:
        ```python
        from diffusers_provenance.app import serve

        serve(["studio-v1-registry"], port=7860)
        ```
    """
    concept_details = _is_loopback(host) if concept_details is None else concept_details
    sources = [RegistrySource(name, Path(name).resolve().name, concept_details, [token]) for name in names]
    serve_sources(sources, host=host, port=port, options=CheckOptions(anchors, output_log, signer))


def serve_sources(
    sources: Sequence[RegistrySource], *, host: str, port: int | None = None, options: CheckOptions = DEFAULT_OPTIONS
) -> None:
    """Run the app like `serve`, with tokens and `concept_details` for each registry."""
    with limit_spin_waiting(), launch_app(sources, host, port, options) as app:
        app.block_thread()


@contextmanager
def launch_app(
    sources: Sequence[RegistrySource], host: str, port: int | None, options: CheckOptions
) -> Iterator[gr.Blocks]:
    """Serve the app from a background thread during the `with` block. Without `sources`, serve the demo."""
    route_utils.GradioMultiPartParser = UploadParser
    paths = [Path(source.name_or_path).resolve() for source in sources]
    with tempfile.TemporaryDirectory() as uploads, tempfile.TemporaryDirectory() as demo:
        # Gradio serves whatever is in its cache or on its allowed paths, so use a new cache and allow no path.
        os.environ.update(GRADIO_TEMP_DIR=uploads, GRADIO_ALLOWED_PATHS="", GRADIO_ANALYTICS_ENABLED="False")
        if sources:
            app = _build_app(CatalogLoader(sources).load_catalog, Path(uploads), {}, options)
        else:
            catalog, examples = create_demo(Path(demo))
            app = _build_app(lambda: catalog, Path(uploads), examples, options)
        app.launch(
            prevent_thread_lock=True,
            server_name=host,
            server_port=port,
            share=False,
            max_file_size=None,  # `UploadParser` applies the limit; a client that knew it would refuse the whole batch
            blocked_paths=[str(path) for path in paths if path.is_dir()],
            head=render_template("head.html"),
            enable_monitoring=False,
            mcp_server=False,
            ssr_mode=False,
            footer_links=["api"],
            theme=gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"]),  # not Google's fonts
            css=(PACKAGE_DIRECTORY / "templates" / "page.css").read_text(encoding="utf-8"),
        )
        try:
            yield app
        finally:
            app.close(verbose=False)
