"""Downloads with the real client, from a Hub on the loopback interface."""

import pytest

from diffusers_provenance import ProvenanceError, Registry

from ..helpers.images import create_image_registry, create_photo, get_names


def test_revisions_tokens_and_the_offline_cache(hub, registry):
    stale = create_image_registry()
    registry.push_to_hub("keys")
    registry.add(["di"])
    registry.push_to_hub("keys")
    stale.add(["ed"])
    stale.push_to_hub("keys")
    assert Registry.from_pretrained("owner/keys", revision=f"{1:040x}").codebook.names == ["ana", "bo", "cy"]
    assert Registry.from_pretrained("owner/keys").codebook.names == ["ana", "bo", "cy", "di", "ed"]
    with pytest.raises(ProvenanceError, match="another registry"):
        create_image_registry(seed=1).push_to_hub("keys")
    with pytest.raises(ProvenanceError, match="did not serve"):
        Registry.from_pretrained("owner/keys", token="hf_unauthorized", force_download=True)
    hub.repos.clear()
    offline = Registry.from_pretrained("owner/keys", local_files_only=True)
    assert get_names(offline.attribute(registry.mark(create_photo(0), "di"))) == ["di"]
