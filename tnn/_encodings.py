"""The encoding of a user's text file."""

import json


def marked_encoding(start: bytes) -> str | None:
    """The one that a byte-order mark names. Its codec drops the mark."""
    found = json.detect_encoding(start)
    return found if found in ("utf-8-sig", "utf-16", "utf-32") else None
