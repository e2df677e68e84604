"""Shortens a text so that different texts stay different."""

import zlib


def shortened(text: str, most: int) -> str:
    """Replace the middle of a text that is longer than `most` with a checksum of the whole."""
    if len(text) <= most:
        return text
    middle = f"...{zlib.crc32(text.encode(errors='backslashreplace')):08x}..."
    half = (most - len(middle)) // 2
    return text[: most - len(middle) - half] + middle + text[-half:]
