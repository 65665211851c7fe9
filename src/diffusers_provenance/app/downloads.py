"""Encodes results as `data:` URLs, so that the server stores no file for a download."""

import base64
import json
from collections.abc import Iterator, Sequence
from typing import Any

from ..media.tables.text import encode_csv
from .public_results import PublicResult, list_attributions, remove_candidates

_COLUMNS = (
    *("file", "verdict", "model", "concept", "owner", "licence", "chance_below", "error", "url", "spans"),
    *("credentials", "unchecked_models", "display_name", "marked_as", "revoked", "regions"),
    *("key_fingerprint", "key_compromised", "output_status", "output_id", "output_time"),
)


def _get_concept_cells(concept: dict[str, Any]) -> dict[str, Any]:
    lists = {
        "spans": [f"{start} to {end} s" for start, end in concept["spans"]],
        "regions": [" ".join(map(str, region)) for region in concept["regions"]],
        "marked_as": concept["marked_as"],
        **{f"output_{key}": [output[key] or "" for output in concept["outputs"]] for key in ("status", "id", "time")},
    }
    return concept | {"concept": concept["name"]} | {key: "; ".join(x) if any(x) else None for key, x in lists.items()}


def _iter_csv_rows(results: Sequence[PublicResult]) -> Iterator[Sequence[object]]:
    yield _COLUMNS
    for result in results:
        file_cells = {
            "credentials": result["credentials"] and result["credentials"]["summary"],
            "unchecked_models": "; ".join(result["unchecked_models"]),
        }
        for attribution in list_attributions(result):
            for concept_cells in list(map(_get_concept_cells, attribution["concepts"])) or [{}]:
                yield list(map((result | attribution | file_cells | concept_cells).get, _COLUMNS))


def encode_data_url(data: bytes, media_type: str) -> str:
    """Return a URL that contains `data`."""
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def encode_downloads(results: Sequence[PublicResult]) -> dict[str, str]:
    """Return the URLs of a batch's results, by file name extension."""
    document = json.dumps(list(map(remove_candidates, results)), indent=1)
    return {
        "json": encode_data_url(document.encode(), "application/json"),
        "csv": encode_data_url(encode_csv(list(_iter_csv_rows(results))), "text/csv"),
    }
