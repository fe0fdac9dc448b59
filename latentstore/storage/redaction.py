"""Keeping credentials out of anything that is printed or stored."""

import re

# Secret keys pasted into a URL often hold "/", so a password runs to the "@"; a port number is not a password.
_USER = re.compile(r"(?<=://)[^\s/:@\[]*:(?!:|\d*/)(?:[^\s/]*|[^\s@]*)@|(?:(?<=http://)|(?<=https://))[^\s/]*@")
_HTTP_QUERY = re.compile(r"(https?://[^\s?]*)\?[^\s'\"<>]*[^\s'\"<>:;,.)]", re.IGNORECASE)
_SIGNED_QUERY = re.compile(
    r"\?(?:[^\s'\"<>]*&)?[\w-]*(?:signature|sig|token|credential|secret|password|key|keyid)="
    r"[^\s'\"<>]*[^\s'\"<>:;,.)]",
    re.IGNORECASE,
)


def redact(text: str) -> str:
    """`text` without the `user:password@` and the signed query string of any URL in it."""
    if "?" in text:
        text = _SIGNED_QUERY.sub("", _HTTP_QUERY.sub(r"\1", text))
    return _USER.sub("", text) if "@" in text else text
