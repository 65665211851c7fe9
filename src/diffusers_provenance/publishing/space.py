"""Plans a Docker Space that runs the app. It includes this package's source, which is on no package index.

A Gradio Space cannot be used: its builder adds `gradio[mcp]`, whose upper bound on pydantic conflicts with ours.
"""

from importlib import metadata

from packaging.requirements import Requirement

from ..core import ProvenanceError
from ..hub.uploads import Files, RemoteRepository, Upload
from ..reporting.templating import PACKAGE_DIRECTORY, get_resource_path
from .cards import build_card
from .space_manifest import MANIFEST_FILE, TOKEN_SECRET, SpaceManifest, SpaceRegistry

_EXTRAS = ("app", "c2pa")
_PLATFORM = {"os_name": "posix", "sys_platform": "linux", "platform_system": "Linux", "platform_machine": "x86_64"}
_ENTRY_POINTS = frozenset({"app.py", "Dockerfile", "index.html"})
# `None` removes the fields of a former Gradio Space.
_FRONT_MATTER = {"sdk": "docker", "app_port": 7860, "sdk_version": None, "python_version": None, "app_file": None}


def _build_requirements() -> bytes:
    """Return the requirements of the base install and of `_EXTRAS`, from the package's metadata."""
    lines = set()
    for requirement in map(Requirement, metadata.requires("diffusers-provenance") or ()):
        marker, requirement.marker = requirement.marker, None
        if not marker or any(marker.evaluate(_PLATFORM | {"extra": extra}) for extra in _EXTRAS):
            lines.add(f"{requirement}\n")
    return "".join(sorted(lines)).encode()


def _collect_files() -> Files:
    """Return the entry point, its requirements, and the modules and templates of every subpackage."""
    resources = get_resource_path("spaces")
    files: Files = {name: resources / name for name in ("Dockerfile", "app.py")}
    for path in sorted({*PACKAGE_DIRECTORY.rglob("*.py"), *PACKAGE_DIRECTORY.glob("**/templates/**/*")}):
        if path.is_file() and not path.is_relative_to(resources):
            files[path.relative_to(PACKAGE_DIRECTORY.parent).as_posix()] = path
    return files | {"requirements.txt": _build_requirements()}


def plan_space_upload(
    space_id: str,
    registry_repo: str,
    model_id: str,
    token: str | None,
    *,
    needs_token: bool,
    private: bool | None = None,
    concept_details: bool = False,
) -> Upload:
    """Plan a Space that serves `registry_repo`, in addition to any registries that it already serves.

    Args:
        space_id: The target Space.
        registry_repo: The Hub id of the registry.
        model_id: Identifies the model to visitors if the registry cannot be loaded.
        token: A token that can read `registry_repo`. It becomes a secret of the Space, and is written to no file.
        needs_token: Whether to refuse a new Space without `token`.
        private: The visibility of a new Space. `None` leaves it to the account's default.
        concept_details: Whether the app shows the concepts' owners, licences and URLs.
    """
    registry = SpaceRegistry(repo_id=registry_repo, model_id=model_id, concept_details=concept_details)

    def build_files(remote: RemoteRepository) -> dict[str, bytes]:
        if MANIFEST_FILE not in remote.file_names:
            if remote.file_names & _ENTRY_POINTS:
                raise ProvenanceError(f"the Space {space_id} contains another app; choose another name")
            if needs_token and not token:
                raise ProvenanceError(f"a new Space needs a token that can read {registry_repo}: set ${TOKEN_SECRET}")
        manifest = SpaceManifest.from_bytes(remote.read_file(MANIFEST_FILE) or b"{}").add_registry(registry)
        card = build_card(remote, "space.md", dict(manifest), _FRONT_MATTER, {"title": "Provenance check"})
        return {MANIFEST_FILE: manifest.to_bytes(), **card}

    def list_source_files(remote: RemoteRepository) -> list[str]:
        return [name for name in remote.file_names if name.startswith(f"{PACKAGE_DIRECTORY.name}/")]

    secrets = {registry.secret_name: token} if token else {}
    return Upload(space_id, _collect_files(), build_files, private, list_source_files, "space", secrets)
