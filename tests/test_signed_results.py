"""Signed attribution results, and `provenance verify`."""

import json
from pathlib import Path

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from diffusers_provenance import Attribution, Match, __version__
from diffusers_provenance.core import hash_file
from diffusers_provenance.credentials import Signer
from diffusers_provenance.signed_results import VerificationFailed, sign_result, verify_result

from .helpers.certificates import write_certificates
from .helpers.cli import run_cli
from .helpers.images import create_photo

FIXTURES = Path(__file__).parent / "fixtures"
FILE = FIXTURES / "format1/large.jpg"
RESULT = Attribution("attributed", "acme/v1", 1e-9, [Match("ana", 1e-9, owner="confidential")])


def create_signer(directory, leaf_key=None):
    write_certificates(directory, leaf_key)
    return Signer(directory / "chain.pem", directory / "key.pem"), (directory / "root.pem").read_text()


@pytest.mark.parametrize(
    "create_key",
    [
        lambda: ec.generate_private_key(ec.SECP384R1()),
        lambda: rsa.generate_private_key(65537, 2048),
        ed25519.Ed25519PrivateKey.generate,
    ],
)
def test_a_result_verifies_with_each_type_of_key(create_key, registry, tmp_path):
    signer, anchors = create_signer(tmp_path, create_key())
    verified = verify_result(sign_result(FILE, RESULT, registry, signer), FILE, anchors)
    assert (verified.signer, verified.certificate_expired) == ("CN=Test studio,O=Test studio", False)
    assert (verified.claims["file_sha256"], verified.claims["detector_version"]) == (hash_file(FILE), __version__)
    assert verified.claims["result"] == RESULT.without_details().to_dict() != RESULT.to_dict()


def test_a_modified_misplaced_or_untrusted_result_is_refused(registry, tmp_path):
    _, other_anchors = create_signer(tmp_path)
    signer, anchors = create_signer(tmp_path)
    token, negative = (sign_result(FILE, x, registry, signer) for x in (RESULT, {"verdict": "not-found"}))
    header, payload, signature = token.split(".")
    unsigned_header = jwt.utils.base64url_encode(
        json.dumps(jwt.get_unverified_header(token) | {"alg": "none"}).encode()
    )
    for arguments, message in (
        ((f"{header}.{negative.split('.')[1]}.{signature}", FILE, anchors), "modified"),
        ((token, tmp_path / "root.pem", anchors), "another file"),
        ((token, FILE, other_anchors), "not trusted"),
        ((f"{unsigned_header.decode()}.{payload}.", FILE, anchors), "not a signed result"),
        ((signer.sign_payload(jwt.utils.base64url_decode(payload), "JWT"), FILE, anchors), "its type"),
        (("é", FILE, anchors), "not a signed result"),
    ):
        with pytest.raises(VerificationFailed, match=message):
            verify_result(*arguments)
    backdated = json.loads(jwt.utils.base64url_decode(payload)) | {"time": "2001-01-01T00:00:00Z"}
    with pytest.raises(VerificationFailed, match="not trusted at 2001"):
        verify_result(signer.sign_payload(json.dumps(backdated).encode(), "provenance-result+jws"), FILE, anchors)


def test_a_result_of_format_version_1_still_verifies(capsys):
    directory = FIXTURES / "signed-result1"
    assert run_cli("verify", directory / "result.jws", FILE, "--trust-anchors", directory / "root.pem") == 0
    assert "large.jpg: attributed" in capsys.readouterr().out


def test_attribute_signs_what_verify_accepts(registry, registry_dir, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(write_certificates(tmp_path))
    registry.mark(create_photo(0, (160, 160)), "ana").save("marked.png")
    create_photo(1, (64, 64)).save("unmarked.png")
    command = ["attribute", registry_dir, "marked.png", "unmarked.png", "gone.png", "--signed-results=signed"]
    signing_options = ["--certificate=chain.pem", "--signing-key=key.pem"]
    assert run_cli(*command) == run_cli(*command[:-1], *signing_options) == 2
    assert run_cli(*command, *signing_options, "--json") == 1
    Path("results.jsonl").write_text(capsys.readouterr().out)
    for name, verdict in {"marked.png": "attributed", "unmarked.png": "not-found"}.items():
        for result_path in ("results.jsonl", f"signed/{hash_file(Path(name))}.jws"):
            assert run_cli("verify", result_path, name, "--trust-anchors=root.pem", "--json") == 0
            assert json.loads(capsys.readouterr().out)["claims"]["result"]["verdict"] == verdict
    assert run_cli("verify", "results.jsonl", "root.pem", "--trust-anchors=root.pem") == 1
    assert run_cli("verify", "results.jsonl", "marked.png", "--trust-anchors=key.pem") == 2
