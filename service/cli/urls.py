"""Recognizing camera URLs, and removing their credentials for display."""

import os
import re

MASK = "***"
URL_PATTERN = re.compile(r"://|^(rtsps?|https?):", re.IGNORECASE)
SCHEMELESS_URL_PATTERN = re.compile(r"[^/:]+:.*@|[^?]+\?.+=")
SCHEME_PATTERN = re.compile(r"(--[\w-]+=)?([a-z][a-z0-9+.-]*://|(rtsps?|https?):/?)", re.IGNORECASE)
# Some recorders take parameters in the path, as in /user=admin&password=secret&channel=1.
PARAMETER_PATTERN = re.compile(r"(?<=[/?&;])([^/?&=]*)=([^&]*)|(?<=[?&])([^&=]+)(?=&|\Z)")
# Vendors have too many names for credentials to list, so these are the values that are shown.
PUBLIC_PARAMETER_PATTERN = re.compile(
    r"(action|camera|channel|fps|profile|resolution|src|stream|subtype|videocodec)=[\w.-]*",
    re.IGNORECASE,
)


def is_url(text: str) -> bool:
    """Return whether `text` is a URL, even a malformed one, and not the path of a file."""
    resembles_url = URL_PATTERN.search(text) or SCHEMELESS_URL_PATTERN.match(text)
    return bool(resembles_url) and not os.path.lexists(text)


def redact_url(text: str) -> str:
    """Mask the user name, password and parameter values if `text` is a URL.

    `urlsplit` is not used, since it misplaces a password that has an unescaped `/`, `?` or `#`.
    """
    if not is_url(text):
        return text
    scheme = SCHEME_PATTERN.match(text)
    start = scheme.end() if scheme else 0
    spans = [(start, text.rfind("@"))] + [
        match.span(match.lastindex or 0)
        for match in PARAMETER_PATTERN.finditer(text, start)
        if not PUBLIC_PARAMETER_PATTERN.fullmatch(match[0])
    ]
    characters = list(text)
    for span_start, span_end in spans:
        for index in range(span_start, span_end):
            characters[index] = "\0"
    return re.sub("\0+", MASK, "".join(characters))
