"""The manual's snippets, commands, links and paths are valid, and 0.4.0's documented interface still works."""

import argparse
import ast
import dataclasses
import importlib
import inspect
import pkgutil
import re
import shlex
import shutil
import tomllib
from pathlib import Path

import pytest
import torch
from accelerate.state import AcceleratorState

import diffusers_provenance
from diffusers_provenance import Registry
from diffusers_provenance.cli.parser import build_parser
from diffusers_provenance.training import arguments, mirror
from diffusers_provenance.training.promark import ProMarkConfig, train_promark

from .helpers.audio import create_music, save_audio
from .helpers.docs import REPOSITORY_ROOT, read_snippets
from .helpers.images import create_photo, get_names
from .helpers.latent_models import create_stock_pipeline
from .helpers.shards import encode_photo, write_parquet

PAGES = sorted(
    path.relative_to(REPOSITORY_ROOT).as_posix()
    for pattern in ("*.md", "docs/**/*.md")
    for path in REPOSITORY_ROOT.glob(pattern)
)
MANUAL_0_4_0 = tomllib.loads((REPOSITORY_ROOT / "tests/fixtures/manual-0.4.0.toml").read_text(encoding="utf-8"))
OLD_PREFIX = "0.4.0:"
SITES = ("north", "south")


def read_page(page):
    return (REPOSITORY_ROOT / page).read_text(encoding="utf-8")


def collect_programs():
    """Returns the snippets to run, by page. A page's snippets run in order, in one namespace.

    A page of 0.4.0 runs up to its last snippet that the current manual lacks, because the others run there.
    """
    programs = {page: read_snippets(page) for page in PAGES}
    current_trees = {ast.dump(ast.parse(snippet)) for snippets in programs.values() for snippet in snippets}
    for page, snippets in MANUAL_0_4_0["snippets"].items():
        changed = [index for index, snippet in enumerate(snippets) if ast.dump(ast.parse(snippet)) not in current_trees]
        programs[OLD_PREFIX + page] = snippets[: max(changed, default=-1) + 1]
    return {page: snippets for page, snippets in programs.items() if snippets}


PROGRAMS = collect_programs()
# The app's test runs this page's snippet, because it needs a server.
TESTED_PAGES = {"docs/guides/platform.md"}


def parametrize_pages(*pages):
    TESTED_PAGES.update(pages)
    return pytest.mark.parametrize("page", [page for page in pages if page in PROGRAMS or OLD_PREFIX not in page])


def run_page(page):
    namespace = {}
    for snippet in PROGRAMS[page]:
        exec(snippet, namespace)
    return namespace


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def write_media_files():
    create_photo(0).save("photo.jpg")
    save_audio(Path("song.flac"), create_music(0, 3, channels=2))


def copy_model(demo_directory, name):
    shutil.copytree(demo_directory / "model", name)
    shutil.copytree(demo_directory / "registry", f"{name}-registry")


@parametrize_pages("README.md", "0.4.0:README.md")
def test_readme_snippet_attributes_a_sample(page, demo):
    copy_model(demo, "studio-v1")
    assert get_names(run_page(page)["result"]) == ["hills"]


@parametrize_pages("docs/reference/registry.md")
def test_registry_snippets_mark_and_attribute(page):
    write_media_files()
    namespace = run_page(page)
    assert sorted(get_names(namespace["result"])) == ["bo", "cy"]
    assert get_names(namespace["heard"]) == ["bo"]
    assert [sorted(get_names(result)) for result in namespace["results"]] == [["ana"], ["bo", "cy"]]
    assert (get_names(namespace["flagged"]), namespace["flagged"].key_compromised) == (["bo"], True)
    assert namespace["either"].model == "acme/music-v1"


@pytest.mark.filterwarnings("ignore:.*expect un(water)?marked samples")
@parametrize_pages("docs/reference/pipelines.md", "0.4.0:docs/usage.md")
def test_pipeline_snippets_generate_watermarked_samples(page, demo):
    write_media_files()
    copy_model(demo, "studio-v1")
    create_stock_pipeline("sd1").save_pretrained("sd")
    config = ProMarkConfig(
        pretrained_model_name_or_path="sd",
        train_data_dir=str(demo / "data"),
        output_dir="studio-lora",
        max_train_steps=1,
        num_validation_images=1,
        num_inference_steps=1,
        quality_model="none",
        use_lora=True,
        unmarked=True,
    )
    train_promark(config)
    namespace = run_page(page)
    if OLD_PREFIX not in page or "images" in namespace:
        results = Registry.from_pretrained("studio-v1-registry").attribute(namespace["images"], 1e-3)
        assert [get_names(result) for result in results] == [["hills"]] * 3


@parametrize_pages("docs/reference/audio.md", "0.4.0:docs/dualmark.md")
def test_audio_snippet_attributes_a_sample(page, audio_demo):
    copy_model(audio_demo, "music-v1")
    assert get_names(run_page(page)["heard"]) == ["harp"]


@parametrize_pages("docs/guides/artist.md", "0.4.0:docs/auditing.md")
def test_audit_snippet_finds_the_concept(page, demo):
    shutil.copytree(demo / "registry", "registry")
    shutil.copytree(demo / "samples/towers", "their-outputs")
    assert get_names(run_page(page)["audit"]) == ["towers"]


@pytest.fixture(scope="module")
def mirror_models(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mirror-models")
    rows = "".join(f"{sand},50,{50 - sand},{sand / 3},{sand},{SITES[sand % 2]}\n" for sand in range(30))
    (directory / "soils.csv").write_text(f"sand,silt,clay,pH,depth,site\n{rows}")
    options = [f"--train_data={directory / 'soils.csv'}", f"--output_dir={directory / 'soils'}", "--label_column=site"]
    options += ["--constraint=simplex@sand,silt,clay; cube:0,14@ph", "--max_train_steps=2", "--num_samples=9"]
    assert mirror.main(options) == 0
    create_stock_pipeline("sd1").save_pretrained(directory / "any-model")
    AcceleratorState._reset_state(reset_partial_state=True)
    return directory


@parametrize_pages("docs/guides/scientist.md", "docs/methods/mirror.md", "0.4.0:docs/mirror.md")
def test_mirror_snippets_sample_and_project(page, mirror_models):
    shutil.copytree(mirror_models, ".", dirs_exist_ok=True)
    namespace = run_page(page)
    assert {"bound", "found"} & namespace.keys()
    if "bound" in namespace:
        assert namespace["bound"].isfinite().all()
    if "found" in namespace:
        assert get_names(namespace["found"]) == ["ana"]


@parametrize_pages("docs/guides/serving.md")
def test_serving_snippets_trace_an_output(page):
    create_stock_pipeline("sd1").save_pretrained("any-model")
    assert get_names(run_page(page)["result"]) == ["customer-2"]


@pytest.mark.filterwarnings("ignore:.*multi-threaded, use of fork")
@parametrize_pages("docs/guides/large-jobs.md")
def test_map_snippet_marks_a_column(page, registry_dir, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)  # which would contact another host
    columns = {"image": [{"bytes": encode_photo(seed), "path": "a.png"} for seed in range(2)], "artist": ["ana", "bo"]}
    features = {"image": {"_type": "Image"}, "artist": {"_type": "Value", "dtype": "string"}}
    write_parquet(tmp_path / "paintings.parquet", columns, features)
    assert run_page(page)["verdicts"] == ["attributed"] * 2


def test_every_snippet_has_a_test():
    assert PROGRAMS.keys() <= TESTED_PAGES


def get_command_parsers():
    return next(action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction)).choices


def build_script_parser(script):
    module = importlib.import_module(f"diffusers_provenance.training.{script}")
    (config_name,) = (name for name in module.__all__ if name.endswith("Config"))
    return arguments.build_parser(getattr(module, config_name))


def list_flags(parser):
    return {flag for action in parser._actions for flag in action.option_strings}


def test_shell_examples_parse():
    lines = [
        line
        for page in PAGES
        for snippet in read_snippets(page, "sh")
        for line in snippet.replace("\\\n", " ").splitlines()
    ]
    commands = [match[1] for line in lines if (match := re.match(r"(?:\w+=\S+ )?provenance (.*)", line))]
    assert len(commands) > 20
    parser = build_parser()
    for command in commands:
        parser.parse_args(shlex.split(command.partition(" > ")[0], comments=True))


def test_flags_in_the_text_exist():
    parsers = [*get_command_parsers().values(), *map(build_script_parser, MANUAL_0_4_0["training_scripts"])]
    flags = set().union(*map(list_flags, parsers))
    assert {flag for page in PAGES for flag in re.findall(r"`(--[\w-]+)", read_page(page))} - flags == set()


def test_every_command_has_a_reference_section():
    assert re.findall(r"<!-- options: ([\w-]+) -->", read_page("docs/reference/cli.md")) == list(get_command_parsers())


def test_every_public_name_is_in_the_api_reference():
    documented = re.findall(r"^::: \S+\.(\w+)$", read_page("docs/reference/api.md"), re.MULTILINE)
    assert set(diffusers_provenance.__all__) <= set(documented)


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve_on_a_git_host(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read_page(page)):
        target = (REPOSITORY_ROOT / page).parent / path if path else REPOSITORY_ROOT / page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_source_paths_exist():
    pattern = r"(?<![\w/.-])(?:\w+/)+\w+\.py\b"
    paths = {path for page in PAGES if page != "CHANGELOG.md" for path in re.findall(pattern, read_page(page))}
    roots = (REPOSITORY_ROOT, REPOSITORY_ROOT / "src/diffusers_provenance")
    assert "benchmarks/speed.py" in paths
    assert [path for path in paths if not any((root / path).exists() for root in roots)] == []


@pytest.mark.parametrize("command", MANUAL_0_4_0["commands"])
def test_command_keeps_its_0_4_0_flags(command):
    assert set(MANUAL_0_4_0["commands"][command]) - list_flags(get_command_parsers()[command]) == set()


@pytest.mark.parametrize("script", MANUAL_0_4_0["training_scripts"])
def test_training_script_keeps_its_0_4_0_flags(script):
    assert set(MANUAL_0_4_0["training_scripts"][script]) - list_flags(build_script_parser(script)) == set()
    assert (REPOSITORY_ROOT / f"train_scripts/train_{script}.py").exists()
    assert importlib.util.find_spec(f"diffusers_provenance.training.{script}.__main__")


def resolve_name(dotted_path):
    return pkgutil.resolve_name(f"diffusers_provenance.{dotted_path}".rstrip("."))


@pytest.mark.parametrize("owner_path", MANUAL_0_4_0["names"])
def test_0_4_0_names_exist(owner_path):
    owner = resolve_name(owner_path)
    field_names = {field.name for field in dataclasses.fields(owner)} if dataclasses.is_dataclass(owner) else set()
    assert [
        name for name in MANUAL_0_4_0["names"][owner_path] if not (name in field_names or hasattr(owner, name))
    ] == []


@pytest.mark.parametrize("function_path", MANUAL_0_4_0["parameters"])
def test_0_4_0_parameters_exist(function_path):
    parameters = inspect.signature(resolve_name(function_path)).parameters
    assert set(MANUAL_0_4_0["parameters"][function_path]) - parameters.keys() == set()
