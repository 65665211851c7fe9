"""Formats an exception of the Hub client as one line that includes the server's message."""

lazy from huggingface_hub import constants
lazy from huggingface_hub.errors import GatedRepoError, HfHubHTTPError

_MAX_MESSAGE_LENGTH = 600
_REMEDIES = {
    401: "Run `hf auth login`, or pass a token that has access to the repository.",
    402: "The account or organisation needs a paid plan or more quota for this request.",
    403: "Use a token that has permission for this repository.",
}


def _find_http_error(error: BaseException | None) -> HfHubHTTPError | None:
    """Follow `__cause__`: the client wraps some HTTP errors in a cache miss, reported as a connection failure."""
    while error is not None and not isinstance(error, HfHubHTTPError):
        error = error.__cause__
    return error


def _flatten_message(message: object) -> str:
    return " ".join(str(message).split())[:_MAX_MESSAGE_LENGTH]


def is_access_error(error: BaseException) -> bool:
    """Return whether the Hub refused the account or token, so that repeating the same request cannot succeed."""
    http_error = _find_http_error(error)
    return http_error is not None and http_error.response.status_code in _REMEDIES


def describe_hub_error(error: BaseException, repo_id: str) -> str:
    """Return the HTTP status, the Hub's message and, for an access error, the remedy."""
    if (http_error := _find_http_error(error)) is None:
        return _flatten_message(error)
    response = http_error.response
    remedy = _REMEDIES.get(response.status_code, "")
    if isinstance(http_error, GatedRepoError):
        url = f"{constants.ENDPOINT}/{repo_id}"
        remedy = f"The repository is gated: request access at {url}, then run `hf auth login` with that account."
    message = _flatten_message(http_error.server_message or http_error).rstrip(".")
    return f"HTTP {response.status_code} {response.reason_phrase}: {message}. {remedy}".rstrip()
