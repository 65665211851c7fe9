"""Content Credentials: signed C2PA manifests that record a file's watermark. Nothing is fetched from the network."""

import base64
import json
import tempfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, Self

from PIL import Image
lazy import c2pa
lazy import jwt
lazy from cryptography import x509
lazy from cryptography.hazmat.primitives import serialization
lazy from cryptography.hazmat.primitives.asymmetric import ec, rsa

from . import __version__
from .core import Attribution, Codebook, ProvenanceError, compute_concept_code, require_extra
from .core.storage import PathLike, create_temporary_path, replace_atomically
from .media.tables.text import read_text
from .media.xmp import AI_SOURCE_TYPE

ASSERTION = "org.diffusers-provenance.watermark"
JWS_ALGORITHMS = ("ES256", "ES384", "ES512", "PS256", "EdDSA")
_SETTINGS: dict[str, Any] = {
    "verify": {"remote_manifest_fetch": False, "ocsp_fetch": False},
    "builder": {"thumbnail": {"enabled": False}},  # the original's thumbnail would be an unmarked copy
}
_FAILURES = {"invalid": "invalid: changed since signing, or badly signed", "remote": "stored remotely; not fetched"}
_AGREEMENTS = {True: "agrees with the watermark", False: "DISAGREES with the watermark", None: ""}
_HAS_C2PA = find_spec("c2pa") is not None


def _get_format(path: PathLike) -> str:
    return Path(path).suffix[1:].lower()


def parse_certificates(text: str, name: object) -> list[x509.Certificate]:
    """Parse PEM `text`, which `name` identifies in the `ProvenanceError` that is raised if it has no certificate."""
    try:
        return x509.load_pem_x509_certificates(text.encode())
    except ValueError:
        raise ProvenanceError(f"{name} contains no certificate in PEM format") from None


def _load_signer_info(certificate: PathLike, key: PathLike) -> tuple[bytes, bytes, bytes, None]:
    """Return the algorithm, the chain, the key as PKCS #8 (which C2PA requires), and no timestamp authority."""
    chain, key_pem = (read_text(Path(path)).encode() for path in (certificate, key))
    try:
        private, leaf = serialization.load_pem_private_key(key_pem, None), x509.load_pem_x509_certificate(chain)
    except ValueError, TypeError:
        raise ProvenanceError(f"{certificate} and {key} must be a PEM certificate and an unencrypted PEM key") from None
    if leaf.public_key() != private.public_key():
        raise ProvenanceError(f"{key} is not the key of the first certificate in {certificate}")
    algorithm = "ps256" if isinstance(private, rsa.RSAPrivateKey) else "ed25519"
    algorithm = f"es{min(private.key_size, 512)}" if isinstance(private, ec.EllipticCurvePrivateKey) else algorithm
    encoding = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    return algorithm.encode(), chain, private.private_bytes(*encoding), None


def _build_manifest(codebook: Codebook | None, concepts: Sequence[str], is_generated: bool) -> dict[str, Any]:
    actions = [{"action": "c2pa.created", "digitalSourceType": AI_SOURCE_TYPE}] if is_generated else []
    assertions: list[object] = [{"label": "c2pa.actions", "data": {"actions": actions}}]
    if codebook:
        actions.append({"action": "c2pa.watermarked.unbound"})
        claim = {"model": codebook.model_id, "key_fingerprint": codebook.key_fingerprint, "concepts": list(concepts)}
        assertions.append({"label": ASSERTION, "data": {"format_version": 1, **claim}})
    generator = {"name": "diffusers-provenance", "version": __version__}
    return {"claim_generator_info": [generator], "assertions": assertions}


class Signer:
    """Signs C2PA manifests and attribution results. It needs the `c2pa` extra.

    Args:
        certificate: A PEM file with the certificate chain, starting with the signing certificate.
        key: A PEM file with that certificate's unencrypted private key (RSA, elliptic curve or Ed25519).

    Raises:
        ProvenanceError: If the extra is missing, the files do not match, or C2PA rejects the certificate.

    Example:
        ```python
        from diffusers_provenance.credentials import Signer

        signer = Signer("chain.pem", "key.pem")
        registry.mark_file("photo.jpg", "marked/photo.jpg", "ana", signer=signer)
        ```
    """

    def __init__(self, certificate: PathLike, key: PathLike) -> None:
        require_extra("c2pa", "c2pa", "cryptography")
        self._info = _load_signer_info(certificate, key)
        with tempfile.TemporaryDirectory() as directory:  # report a rejected certificate before any long job
            Image.new("RGB", (1, 1)).save(test_file := Path(directory, "test.png"))
            try:
                self.sign(test_file, test_file, None, ())
            except ProvenanceError as error:
                raise ProvenanceError(f"C2PA does not accept {certificate} with {key}: {error.__cause__}") from None

    def __repr__(self) -> str:
        return "Signer(secret)"

    def sign(
        self,
        file: PathLike,
        target: PathLike,
        codebook: Codebook | None,
        concepts: Sequence[str],
        original: PathLike | None = None,
    ) -> None:
        """Write a signed copy of a file, atomically.

        Args:
            file: The file to sign.
            target: The output path, which may equal `file`. Its extension must match the format of `file`.
            codebook: The codebook of the file's watermark, or `None` to claim no watermark.
            concepts: The concepts that the watermark credits.
            original: The file of which `file` is a marked copy. It becomes the manifest's parent ingredient, with any
                manifest that it has. Without it, the manifest declares `file` AI-generated.

        Raises:
            ProvenanceError: If C2PA does not support the format, or signing fails.
        """
        if (file_format := _get_format(target)) not in c2pa.Builder.get_supported_mime_types():
            raise ProvenanceError(f"C2PA has no manifest for .{file_format} files; choose another format")
        try:
            with (
                c2pa.Context.from_dict(_SETTINGS) as context,
                c2pa.Signer.from_info(c2pa.C2paSignerInfo(*self._info)) as signer,
                c2pa.Builder(_build_manifest(codebook, concepts, not original), context=context) as builder,
                create_temporary_path(Path(target)) as temporary_path,
            ):
                if original:
                    builder.set_intent(c2pa.C2paBuilderIntent.EDIT)
                    with Path(original).open("rb") as parent:
                        builder.add_ingredient({"relationship": "parentOf"}, _get_format(original), parent)
                with Path(file).open("rb") as unsigned, temporary_path.open("w+b") as signed:
                    builder.sign(signer, file_format, unsigned, signed)
                replace_atomically(temporary_path, Path(target))
        except c2pa.C2paError as error:
            raise ProvenanceError(f"cannot sign {target}: {error}") from error

    def sign_payload(self, payload: bytes, token_type: str) -> str:
        """Return a compact JSON Web Signature of `payload`, with `token_type` and the certificates in its header."""
        c2pa_algorithm, chain, key, _ = self._info
        algorithm = "EdDSA" if c2pa_algorithm == b"ed25519" else c2pa_algorithm.decode().upper()
        encoded = (x.public_bytes(serialization.Encoding.DER) for x in x509.load_pem_x509_certificates(chain))
        headers = {"typ": token_type, "x5c": [base64.b64encode(data).decode() for data in encoded]}
        return jwt.PyJWS().encode(payload, jwt.Key.load(key, algorithm), algorithm, headers)


@dataclass(frozen=True)
class Credentials:
    """The claims of a C2PA manifest.

    Attributes:
        state: `"valid"` has a correct signature, which anyone can make; `"trusted"` also chains to a trust anchor.
            `"invalid"` failed verification, and `"remote"` is stored outside the file and was not fetched.
        signer: The name in the signing certificate.
        ai_generated: Whether the manifest declares the file AI-generated.
        model: The model id that it claims.
        concepts: The concepts that it claims.
        agrees: Whether these claims match the watermark, or `None` if there is nothing to compare.
    """

    state: Literal["trusted", "valid", "invalid", "remote"]
    signer: str | None = None
    ai_generated: bool = False
    model: str | None = None
    concepts: tuple[str, ...] = ()
    agrees: bool | None = None

    def compare_with(self, result: Attribution, model_ids: Collection[str]) -> Self:
        """Return a copy in which `agrees` compares the claims with `result`, from the registries of `model_ids`."""
        detected = {attribution.model: attribution for attribution in (result, *result.others) if attribution.model}
        if self.model is None or (self.model not in model_ids and not detected):
            return self
        if self.model not in detected:
            return replace(self, agrees=False)
        codes = set(map(compute_concept_code, detected[self.model].embedded_names))
        return replace(self, agrees=not self.concepts or codes == set(map(compute_concept_code, self.concepts)))

    def to_dict(self) -> dict[str, Any]:
        """Return the attributes as JSON-serializable values."""
        return asdict(self) | {"concepts": list(self.concepts)}

    def __str__(self) -> str:
        trust = "trusted" if self.state == "trusted" else "valid, but the signer is not trusted"
        claim = self.model and f"names {self.model}" + (f" and {', '.join(self.concepts)}" if self.concepts else "")
        parts = [trust, f"signed by {self.signer}", "AI-generated" * self.ai_generated, claim, _AGREEMENTS[self.agrees]]
        return _FAILURES.get(self.state) or "; ".join(filter(None, parts))


def read_anchors(path: PathLike | None) -> str | None:
    """Read trusted root certificates from the PEM file `path`, if it is set."""
    if path is None:
        return None
    require_extra("c2pa", "c2pa", "cryptography")
    parse_certificates(text := read_text(Path(path)), path)
    return text


def _parse_manifest(manifest: Mapping[str, Any], is_trusted: bool) -> Credentials:
    data = {a["label"]: a["data"] for a in manifest.get("assertions", []) if isinstance(a.get("data"), dict)}
    actions = [action for key in data if key.startswith("c2pa.actions") for action in data[key].get("actions", [])]
    signature, claim = manifest.get("signature_info", {}), data.get(ASSERTION, {})
    return Credentials(
        state="trusted" if is_trusted else "valid",
        signer=signature.get("issuer") or signature.get("common_name"),
        ai_generated=any(action.get("digitalSourceType") == AI_SOURCE_TYPE for action in actions),
        model=str(claim["model"]) if "model" in claim else None,
        concepts=tuple(map(str, claim["concepts"])) if isinstance(claim.get("concepts"), list) else (),
    )


def read_credentials(file: PathLike, anchors: str | None = None) -> Credentials | None:
    """Verify a file's manifest against the PEM text `anchors`. Returns `None` without a manifest or the extra."""
    if not _HAS_C2PA:
        return None
    settings = _SETTINGS | ({"trust": {"trust_anchors": anchors}} if anchors else {})
    try:
        with (
            Path(file).open("rb") as stream,
            c2pa.Context.from_dict(settings) as context,
            c2pa.Reader(_get_format(file), stream, context=context) as reader,
        ):
            store = json.loads(reader.json())
    except c2pa.C2paError as error:
        if "remote" in str(error).lower():
            return Credentials("remote")
        return Credentials("invalid") if isinstance(error, c2pa.C2paError.Verify | c2pa.C2paError.Signature) else None
    if (state := store.get("validation_state")) not in ("Valid", "Trusted"):
        return Credentials("invalid")
    return _parse_manifest(store["manifests"][store["active_manifest"]], state == "Trusted")
