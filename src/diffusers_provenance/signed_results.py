"""Signed attribution results: JSON Web Signatures (RFC 7515) that carry the signer's certificate chain."""

import base64
import json
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import AwareDatetime, field_validator
lazy import jwt
lazy from cryptography import x509
lazy from cryptography.exceptions import UnsupportedAlgorithm
lazy from cryptography.x509 import verification

from . import __version__
from .core import DEFAULT_FPR, Attribution, PathLike, ProvenanceError, Record, hash_file, parse_record, require_extra
from .credentials import JWS_ALGORITHMS, Signer, parse_certificates
lazy from .registry import Registries, Registry

_TOKEN_TYPE = "provenance-result+jws"  # so that nothing else that the key has signed passes as a result


class VerificationFailed(ProvenanceError):
    """A signed result is malformed or modified, has an untrusted signer, or is about another file."""

    exit_status = 1  # not a usage error, unlike other instances of `ProvenanceError`


class _Claims(Record):
    """The payload. `models` has each tested model with its keys' fingerprints, which a negative verdict refers to."""

    format_version: Literal[1]
    file_sha256: str
    time: AwareDatetime
    detector: str
    detector_version: str
    fpr: float
    models: list[dict[str, Any]]
    result: dict[str, Any]

    @field_validator("result")
    @classmethod
    def _check_verdict(cls, result: dict[str, Any]) -> dict[str, Any]:
        if "verdict" not in result:
            raise ValueError("it has no verdict")
        return result


@dataclass(frozen=True)
class VerifiedResult:
    """A signed result whose signature, certificate chain and file hash are valid.

    Attributes:
        signer: The subject of the signing certificate, as an RFC 4514 string.
        certificate_expired: Whether a certificate of the chain has expired since. The time is only the signer's claim.
        claims: The payload: `file_sha256`, `time`, `detector`, `detector_version`, `fpr`, `models` and `result`.
    """

    signer: str
    certificate_expired: bool
    claims: dict[str, Any]


def sign_result(
    file: PathLike,
    result: Attribution | Mapping[str, Any],
    registries: Registry | Registries,
    signer: Signer,
    *,
    fpr: float = DEFAULT_FPR,
) -> str:
    """Sign the attribution of a file, with its hash, the detector's version and the current time.

    Args:
        file: The file that was attributed.
        result: Its attribution, which is signed without owners, licences and URLs; or a JSON object with a `verdict`.
        registries: What it was tested against.
        signer: The certificate chain and its key.
        fpr: The false-positive rate of the test.

    Returns:
        A JSON Web Signature in compact form. Anyone can read its payload.

    Raises:
        ProvenanceError: If `result` has no verdict.
    """
    require_extra("c2pa", "jwt")
    fields = result.without_details().to_dict() if isinstance(result, Attribution) else dict(result)
    if "verdict" not in fields:
        raise ProvenanceError(f"result must have the key 'verdict', got {list(fields)}")
    codebooks = [x.codebook for x in (registries.members if isinstance(registries, Registries) else [registries])]
    claims = _Claims(
        format_version=1,
        file_sha256=hash_file(Path(file)),
        time=datetime.now(UTC).replace(microsecond=0),
        detector="diffusers-provenance",
        detector_version=__version__,
        fpr=fpr,
        models=[{"model": x.model_id, "key_fingerprints": x.key_fingerprints} for x in codebooks],
        result=fields,
    )
    return signer.sign_payload(claims.model_dump_json().encode(), _TOKEN_TYPE)


def read_file_hash(token: str) -> str | None:
    """Return the hash that `token` claims, without any verification, or `None` if it is malformed."""
    require_extra("c2pa", "jwt")
    try:
        return jwt.decode(token, options={"verify_signature": False}).get("file_sha256")
    except jwt.PyJWTError:
        return None


def _verify_signature(token: str) -> tuple[list[x509.Certificate], bytes]:
    """Return the certificate chain of `token`, and the payload that its first certificate has signed."""
    try:
        if (header := jwt.get_unverified_header(token)).get("typ") != _TOKEN_TYPE:
            raise ValueError(f"its type is {header.get('typ')!r}")
        leaf, *issuers = (x509.load_der_x509_certificate(base64.b64decode(text)) for text in header.get("x5c", ()))
        if (algorithm := header.get("alg")) not in JWS_ALGORITHMS:
            raise ValueError(f"its algorithm is {algorithm!r}")
        key = jwt.Key.load(leaf.public_key(), algorithm)  # type: ignore[arg-type]
        return [leaf, *issuers], jwt.PyJWS().decode(token, key, [algorithm])
    except jwt.InvalidSignatureError:
        raise VerificationFailed("the signature is invalid: the result was modified after signing") from None
    except (jwt.PyJWTError, UnsupportedAlgorithm, x509.InvalidVersion, ValueError, TypeError) as error:
        raise VerificationFailed(f"this is not a signed result: {error}") from None


def _check_issuer_key_usage(_policy: object, _certificate: object, usage: x509.KeyUsage | None) -> None:
    if usage and not usage.key_cert_sign:
        raise ValueError("an issuer's key usage excludes certificates")


def _check_key_usage(_policy: object, _certificate: object, usage: x509.KeyUsage | None) -> None:
    if usage and not usage.digital_signature:
        raise ValueError("the signing certificate's key usage excludes signatures")


def _check_extended_key_usage(_policy: object, _certificate: object, usages: x509.ExtendedKeyUsage | None) -> None:
    """Reject a TLS certificate, which an authority that also issues signing certificates gives to any host."""
    if usages and set(usages) <= {x509.OID_SERVER_AUTH, x509.OID_CLIENT_AUTH}:
        raise ValueError("the signing certificate is only for TLS")


def _verify_chain(chain: list[x509.Certificate], anchors: str, time: datetime) -> list[x509.Certificate]:
    """Return the path from the signing certificate to one of `anchors`, which must be valid at `time`."""
    agnostic, policies = verification.Criticality.AGNOSTIC, verification.ExtensionPolicy
    # The default policies are those of TLS, whose names and extended key usage a signing certificate lacks.
    issuer_policy = policies.permit_all().require_present(x509.BasicConstraints, agnostic, None)
    issuer_policy = issuer_policy.may_be_present(x509.ExtendedKeyUsage, agnostic, None)
    issuer_policy = issuer_policy.may_be_present(x509.KeyUsage, agnostic, _check_issuer_key_usage)
    leaf_policy = policies.permit_all().may_be_present(x509.KeyUsage, agnostic, _check_key_usage)
    leaf_policy = leaf_policy.may_be_present(x509.ExtendedKeyUsage, agnostic, _check_extended_key_usage)
    builder = verification.PolicyBuilder().store(verification.Store(parse_certificates(anchors, "anchors"))).time(time)
    verifier = builder.extension_policies(ca_policy=issuer_policy, ee_policy=leaf_policy).build_client_verifier()
    try:
        return verifier.verify(chain[0], chain[1:]).chain
    except verification.VerificationError as error:
        signer = chain[0].subject.rfc4514_string()
        raise VerificationFailed(f"the signer {signer!r} is not trusted at {time}: {error}") from None


def verify_result(token: str, file: PathLike, anchors: str) -> VerifiedResult:
    """Verify a signed result. Nothing is fetched, so a revoked certificate is not detected.

    Args:
        token: The output of `sign_result`.
        file: The file that the result must be about.
        anchors: The trusted root certificates, as PEM text.

    Returns:
        The signer and the claims.

    Raises:
        VerificationFailed: If the signature, the certificate chain or the file's hash is wrong.
        ProvenanceError: If `anchors` has no certificate, or the result has an unknown format version.
    """
    require_extra("c2pa", "jwt", "cryptography")
    chain, payload = _verify_signature(token.strip())
    claims = parse_record(_Claims, payload, "the signed result")
    path = _verify_chain(chain, anchors, claims.time)
    if (actual_hash := hash_file(Path(file))) != claims.file_sha256:
        raise VerificationFailed(f"the result is about another file: the SHA-256 of {file} is {actual_hash}")
    has_expired = any(certificate.not_valid_after_utc < datetime.now(UTC) for certificate in path)
    return VerifiedResult(chain[0].subject.rfc4514_string(), has_expired, json.loads(payload))
