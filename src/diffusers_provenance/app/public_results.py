"""Reduces an attribution to what visitors may see.

P-values are quantized and similarities are omitted, because exact scores would guide an iterative attack that removes
or copies a watermark. Each field is listed explicitly, so that a new attribute of a result is private by default.
"""

from collections.abc import Collection, Iterable
from typing import Any

from ..core import DETAIL_FIELDS, Attribution, Match
from ..core.output_match import OutputMatch

type PublicResult = dict[str, Any]

# Each p-value is rounded up to one of these bounds, which the page words as "one in ...".
P_VALUE_BOUNDS = {1.0: "", 1e-3: "a thousand", 1e-6: "a million", 1e-9: "a billion", 1e-12: "a trillion"}
_MAX_CANDIDATES = 5


def _quantize_p_value(p_value: float) -> float:
    return min(bound for bound in P_VALUE_BOUNDS if p_value <= bound)


def _sort_matches(matches: Iterable[Match]) -> list[Match]:
    """The exact order would leak scores."""
    return sorted(matches, key=lambda match: (_quantize_p_value(match.p_value), match.name))


def _serialize_output(output: OutputMatch, has_details: bool) -> dict[str, Any]:
    fields = output.to_dict()
    return {"status": output.status, **{key: fields[key] if has_details else None for key in ("id", "time")}}


def _serialize_match(match: Match, has_details: bool) -> dict[str, Any]:
    return {
        "name": match.name,
        "display_name": match.display_name,
        **{key: getattr(match, key) if has_details else None for key in DETAIL_FIELDS},
        "chance_below": _quantize_p_value(match.p_value),
        "spans": [list(map(round, span)) for span in match.spans],
        "regions": [list(map(int, region)) for region in match.regions],
        "revoked": match.revoked,
        "marked_as": list(match.marked_as),
        "key_fingerprint": match.key_fingerprint,
        "key_compromised": match.key_compromised,
        "outputs": [_serialize_output(output, has_details) for output in match.outputs],
    }


def serialize_attribution(result: Attribution, confidential_models: Collection[str]) -> PublicResult:
    """Return the JSON form of `result` for visitors. It has no details of the concepts of `confidential_models`."""
    has_details = result.model not in confidential_models
    bounds = [(match.name, _quantize_p_value(match.p_value)) for match in _sort_matches(result.candidates)]
    return {
        "verdict": result.verdict,
        "model": result.model,
        "chance_below": _quantize_p_value(result.p_value),
        "concepts": [_serialize_match(match, has_details) for match in _sort_matches(result.concepts)],
        "candidates": [{"name": name, "chance_below": bound} for name, bound in bounds if bound < 1][:_MAX_CANDIDATES],
        "key_fingerprint": result.key_fingerprint,
        "key_compromised": result.key_compromised,
        "others": [serialize_attribution(other, confidential_models) for other in result.others],
    }


def remove_candidates(result: PublicResult) -> PublicResult:
    """Return a copy that names no concept which failed the test. A reader would mistake such a name for evidence."""
    fields = {key: value for key, value in result.items() if key != "candidates"}
    return fields | {"others": list(map(remove_candidates, result["others"]))}


def list_attributions(result: PublicResult) -> list[PublicResult]:
    """Return the result of each model that a file's `result` covers."""
    return [result, *result["others"]]
