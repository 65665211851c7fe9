"""`provenance verify`."""

import json
from argparse import Namespace
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from ..core import hash_file
from ..credentials import read_anchors
from ..media.tables.text import read_text
from ..signed_results import VerificationFailed, read_file_hash, verify_result


def _find_token(path: Path, file: Path) -> str:
    """Return the content of a `.jws` file, or the signed result for `file` in the output of `attribute --json`."""
    if not (text := read_text(path).strip()).startswith("{"):
        return text
    tokens = []
    for line in text.split("\n"):
        with suppress(ValueError, KeyError, TypeError):
            tokens.append(str(json.loads(line)["signed_result"]))
    if not tokens:
        raise VerificationFailed(f"{path} has no line with a JSON object that has the key 'signed_result'")
    file_hash = hash_file(file)
    return next((token for token in tokens if read_file_hash(token) == file_hash), tokens[0])


def run_command(arguments: Namespace) -> int:
    """Print the claims of a signed result, if it is valid for the file and has a trusted signer."""
    anchors = read_anchors(arguments.trust_anchors) or ""
    verified = verify_result(_find_token(arguments.result, arguments.file), arguments.file, anchors)
    if arguments.json:
        print(json.dumps(asdict(verified)))
        return 0
    claims, result = verified.claims, verified.claims["result"]
    print(f"Verified: signed by {verified.signer} at {claims['time']}, with {claims['detector']}", end=" ")
    print(claims["detector_version"] + " (the certificate has since expired)" * verified.certificate_expired)
    print(f"Tested against {', '.join(str(item.get('model')) for item in claims['models'])} at fpr {claims['fpr']:g}")
    print(f"Verdict for {arguments.file}: {result['verdict']}")
    print(json.dumps(result, indent=2))
    return 0
