"""Escapes untrusted text for any output. Every command imports this, so it imports nothing."""

_SHORT_ESCAPES = {"\n": "\\n", "\r": "\\r", "\t": "\\t"}


def printable(text: str) -> str:
    """Return the text on one line, escaping whatever could control a terminal or hide text.

    That covers control characters, bidirectional overrides, invisible characters and the bytes of
    a file name that could not be decoded.
    """
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else _escaped(char) for char in text)


def _escaped(char: str) -> str:
    code = ord(char)
    if 0xDC80 <= code <= 0xDCFF:  # How Python carries an undecodable byte
        code -= 0xDC00
    if code <= 0xFF:
        return _SHORT_ESCAPES.get(char, f"\\x{code:02x}")
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"
