"""Renders the parts of the page as HTML."""

import re
from collections import Counter
from collections.abc import Sequence

from ..core import DEFAULT_FPR
from ..media.media_types import SUFFIXES
from ..reporting.templating import render_template
from .catalog import Catalog
from .checking import MAX_MEGABYTES, MAX_SECONDS, CheckedFile
from .downloads import encode_data_url, encode_downloads
from .public_results import P_VALUE_BOUNDS, PublicResult, list_attributions
from .uploads import MAX_FILES

_WEB_URL = re.compile(r"https?://[^\s/\\]\S*", re.IGNORECASE)


def _list_warnings(result: PublicResult) -> list[str]:
    """Return the keys of the findings that put a file's verdict in doubt."""
    attributions, credentials = list_attributions(result), result["credentials"]
    concepts = [concept for attribution in attributions for concept in attribution["concepts"]]
    findings = {
        "revoked": any(concept["revoked"] for concept in concepts),
        "compromised": any(x["model"] and x["key_compromised"] for x in attributions),
        "unmatched": any(output["status"] == "unmatched" for concept in concepts for output in concept["outputs"]),
        "credentials": credentials and (credentials["agrees"] is False or credentials["state"] == "invalid"),
    }
    return [key for key, is_present in findings.items() if is_present]


def render_notice(title: str, message: str) -> str:
    """Render an alert that concerns no particular file."""
    return render_template("notice.html", title=title, message=message)


def render_introduction(catalog: Catalog) -> str:
    """Render what the app does, and which models it checks."""
    return render_template("introduction.html", catalog=catalog)


def render_guide(catalog: Catalog) -> str:
    """Render the meaning of each verdict, the formats that `catalog` reads, and the limits."""
    suffixes = {modality: set(values) for modality, values in SUFFIXES.items()}
    suffixes["audio"] -= suffixes["video"]
    return render_template(
        "guide.html",
        modalities=catalog.registries.modalities,
        formats={modality: sorted(suffix[1:].upper() for suffix in values) for modality, values in suffixes.items()},
        limits={"files": MAX_FILES, "megabytes": MAX_MEGABYTES, "minutes": MAX_SECONDS // 60},
        threshold=P_VALUE_BOUNDS[DEFAULT_FPR],
    )


def render_results(files: Sequence[CheckedFile], catalog: Catalog) -> str:
    """Render a summary, the downloads, and a card for each file."""
    results = [file.result for file in files]
    warnings = list(map(_list_warnings, results))
    return render_template(
        "results.html",
        cards=list(zip(files, warnings, strict=True)),
        verdict_counts=Counter(result["verdict"] for result in results),
        warning_counts=Counter(key for keys in warnings for key in keys),
        downloads=encode_downloads(results),
        is_demo=catalog.is_demo,
        bounds=P_VALUE_BOUNDS,
        fpr=DEFAULT_FPR,
        is_web_url=lambda url: bool(_WEB_URL.fullmatch(url or "")),
        encode_data_url=encode_data_url,
        list_attributions=list_attributions,
    )
