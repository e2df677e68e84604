"""A file's bytes → blocks of whole UTF-8 lines, however it was compressed, encoded or cut."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterator

from pymon.errors import LogError

LARGEST_BYTES = 16 << 30
BLOCK_BYTES = 8 << 20
LONGEST_LINE = 1 << 16
TOO_LARGE = f"It has more than {LARGEST_BYTES >> 30} GiB of text. Cut it up with `split -C 8G`."
DAMAGED_LINE = b"?\n"

_COMPRESSED = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ\0": lzma.open}
_NOT_TEXT = {
    b"PK\3\4": "It is a zip file or a spreadsheet. Unpack it, or save it as CSV.",
    b"\x28\xb5\x2f\xfd": "It is compressed with zstd. Try: zstdcat FILE | pymon summary -",
    b"PAR1": "It is one Parquet file. Give the job's whole folder.",
}
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_ESCAPE = re.compile(rb"\x1b(?:\[[0-9;?]*[A-Za-z]|\([AB0])")
_UP_TO_NUL = re.compile(rb"^[^\n]*\0", re.MULTILINE)
_LAST_CELL = re.compile(rb"(?:^|[,;\t|]|  ) *([^,;\t| ]*(?: [^,;\t| ]+)?) *$")
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)


class Text:
    def __init__(self, file: io.BufferedReader, on_read: Callable[[], None]) -> None:
        self._file, self._on_read = file, on_read
        self.bytes_read = 0
        self.notes: list[str] = []

    def blocks(self) -> Iterator[bytes]:
        """Each ends with a newline. One that holds only part of a line is empty."""
        rest = previous = b""
        for data in self._decoded():
            # A CR at the very end may be half of a CRLF.
            end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1
            block = _cleaned(b"".join([rest, memoryview(data)[:end]])) if end else b""
            rest = data[end:] if end else rest + data
            if len(rest) > LONGEST_LINE:
                rest = rest.rstrip(b"\0")[:LONGEST_LINE] + b"\0"
            previous = (previous + block[-LONGEST_LINE:])[-LONGEST_LINE:]
            yield block
        if last := rest.rstrip(b"\0\x1a"):
            whole = last.endswith(b"\r") or not _is_cut(last, previous)
            yield _cleaned(last + b"\n") if whole else DAMAGED_LINE

    def _decoded(self) -> Iterator[bytes]:
        decoder = None
        for data in self._unpacked():
            if decoder is None:
                decoder = codecs.getincrementaldecoder(_encoding(data))(errors="replace")
                is_utf8 = _encoding(data) == "utf-8"
            if not (is_utf8 and data.isascii()):
                data = decoder.decode(data).replace("\ufeff", "").replace("\xa0", " ").encode()
            yield data

    def _unpacked(self) -> Iterator[bytes]:
        start = self._file.peek(8)
        for magic, reason in _NOT_TEXT.items():
            if start.startswith(magic):
                raise LogError(reason)
        opener = next((it for magic, it in _COMPRESSED.items() if start.startswith(magic)), None)
        source = opener(self._file) if opener else self._file  # type: ignore[operator]
        ended = False
        while not ended:
            pieces, size = [], 0
            try:
                while size < BLOCK_BYTES and not ended:
                    pieces.append(source.read1(BLOCK_BYTES - size))
                    size, ended = size + len(pieces[-1]), not pieces[-1]
            except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
                if opener is None or getattr(error, "errno", None):
                    raise
                self.notes.append(
                    "The compressed file is cut short or damaged; its start was read."
                )
                ended = True
            self.bytes_read += size
            if self.bytes_read > LARGEST_BYTES:
                raise LogError(TOO_LARGE)
            self._on_read()
            if size:
                yield b"".join(pieces)


def _encoding(start: bytes) -> str:
    for bom, name in _BOMS.items():
        if start.startswith(bom):
            return name
    even, odd = start[0:200:2], start[1:200:2]
    for name, text, zeros in (("utf-16-le", even, odd), ("utf-16-be", odd, even)):
        if zeros.count(0) > 0.9 * len(zeros) and 0 not in text:
            return name
    return "utf-8"


def _cleaned(block: bytes) -> bytes:
    if b"\r" in block:
        block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if b"\x1b" in block:
        block = _ESCAPE.sub(b"", block)
    if b"\0" in block:
        # What stands before NULs was cut by the crash that left them; a whole line may follow.
        block = _UP_TO_NUL.sub(lambda run: DAMAGED_LINE if run[0].strip(b"\0") else b"", block)
    return block if block.isascii() else block.decode(errors="replace").encode()


def _is_cut(line: bytes, before: bytes) -> bool:
    """Whether a last line without a newline ends sooner than those before it: 2 for 27."""

    def shape(text: bytes) -> bytes:
        cell = _LAST_CELL.search(text[-200:])
        return cell[1].translate(_DIGITS_TO_ZERO) if cell else b""

    recent = Counter(shape(earlier) for earlier in before.splitlines()[-16:])
    own = shape(line)
    longer = sum(count for it, count in recent.items() if it != own and it.startswith(own))
    return longer > recent[own]
