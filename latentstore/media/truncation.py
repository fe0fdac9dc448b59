"""Whether a file stops before its own structure does.

FFmpeg reads most cut-off files as shorter ones, and a header's duration is no guide, since edit lists and live
recordings make it wrong in whole files. The byte lengths that containers declare are reliable.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable

# `(offset, count)` to bytes; short at the end of the file.
Read = Callable[[int, int], bytes]

_TAIL_BYTES = 1 << 17  # Longer than two Ogg pages or MPEG packets.
_EBML_SEGMENT = b"\x18\x53\x80\x67"


def is_truncated(descriptor: int, demuxer: str | None) -> bool:
    """`demuxer` is FFmpeg's name for the format, or None if it could not open the file."""

    def read(offset: int, count: int) -> bytes:
        return os.pread(descriptor, count, offset)

    size, head = os.fstat(descriptor).st_size, read(0, 12)
    if head[4:8] in (b"ftyp", b"moov", b"mdat", b"wide", b"free"):
        return _mp4(read, size)
    if head.startswith(b"\x1a\x45\xdf\xa3"):
        return _matroska(read, size)
    if head[:4] in (b"RIFF", b"FORM"):
        return _riff(read, size)
    if head.startswith(b"OggS"):
        return _ogg(read(max(0, size - _TAIL_BYTES), _TAIL_BYTES))
    if head.startswith(b"GIF8"):
        return not read(max(0, size - 64), 64).rstrip(b"\0\r\n").endswith(b";")
    if demuxer == "mpeg":
        return _program_stream(read(max(0, size - _TAIL_BYTES), _TAIL_BYTES))
    if demuxer == "mpegts":
        return _transport_stream(read(max(0, size - 1024), 1024))
    check = {"mp3": _mp3, "flv": _flv, "asf": _asf, "mxf": _mxf, "caf": _caf, "yuv4mpegpipe": _y4m}.get(demuxer or "")
    return check is not None and check(read, size)


def _mp4(read: Read, size: int) -> bool:
    at, kind = 0, b""
    while at + 8 <= size:
        head = read(at, 16)
        length, kind = int.from_bytes(head[:4]), head[4:8]
        if length == 1:
            length = int.from_bytes(head[8:])
        if length < 8:
            return False
        if at + length > size:
            return kind in (b"mdat", b"moov", b"moof")  # Phones append trailers that are not boxes.
        at += length
    return kind == b"moof"


def _matroska(read: Read, size: int) -> bool:
    at = 0
    while at < size:
        head = read(at, 12)
        id_bytes = 9 - head[0].bit_length()
        if id_bytes > 4:
            return False  # Padding, or damage that the decoder will meet.
        if id_bytes >= len(head):
            return True
        length_bytes = 9 - head[id_bytes].bit_length()
        unknown = (1 << 7 * length_bytes) - 1
        length = int.from_bytes(head[id_bytes : id_bytes + length_bytes]) & unknown
        # Live recordings leave the lengths of the segment and its clusters unknown: step inside those.
        at += id_bytes + length_bytes + (0 if length == unknown else length)
        if head.startswith(_EBML_SEGMENT) and length != unknown:
            break
    return at > size


def _riff(read: Read, size: int) -> bool:
    at = 0
    while (head := read(at, 8))[:4] in (b"RIFF", b"FORM"):
        length = int.from_bytes(head[4:], "little" if head.startswith(b"RIFF") else "big")
        if 0x7FFF0000 <= length <= 0x8000FFFF or length >= 0xFFFF0000:
            return False  # What programs write when their output is a pipe.
        if at + length > size:  # Some count the 8 bytes of this header, so they are left out here.
            return True
        at += 8 + length + length % 2
    return False


def _ogg(tail: bytes) -> bool:
    page = tail[tail.rfind(b"OggS\0") :]
    return len(page) < 27 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]])


def _program_stream(tail: bytes) -> bool:
    at = tail.rfind(b"\0\0\1\xba")
    if at < 0:
        return False
    if at + 14 > len(tail):
        return True
    at += 14 + (tail[at + 13] & 7) if tail[at + 4] >> 6 == 1 else 12
    while tail[at : at + 3] == b"\0\0\1" and tail[at + 3 : at + 4] > b"\xb9":
        at += 6 + int.from_bytes(tail[at + 4 : at + 6])
    return at > len(tail)


def _transport_stream(tail: bytes) -> bool:
    # The last packets of a whole file begin with their sync byte, in one of the three packet sizes in use.
    layouts = ((188, 188), (188, 192), (204, 204))
    return not any(set(tail[-last::-step]) == {0x47} for last, step in layouts)


def _mp3(read: Read, size: int) -> bool:
    tag, at = read(0, 10), 0
    if tag.startswith(b"ID3"):
        at = 10 + sum(byte << 7 * place for place, byte in enumerate(reversed(tag[6:])))
    first = read(at, 64)
    found = max(first.find(b"Xing"), first.find(b"Info"))
    if found < 0 or int.from_bytes(first[found + 4 : found + 8]) & 3 != 3:
        return False
    # Some encoders count the tags, so the length is held against the whole file.
    return int.from_bytes(first[found + 12 : found + 16]) > size


def _flv(read: Read, size: int) -> bool:
    at = int.from_bytes(read(5, 4)) + 4
    while at < size:
        head = read(at, 4)
        if head[0] & 0x1F not in (8, 9, 18):  # Sound, video, metadata.
            return False
        at += 11 + int.from_bytes(head[1:]) + 4
    return at - 4 > size  # Some leave out the length that follows the last tag.


def _asf(read: Read, size: int) -> bool:
    header = int.from_bytes(read(16, 8), "little")
    return header > size or header + int.from_bytes(read(header + 16, 8), "little") > size


def _mxf(read: Read, size: int) -> bool:
    at = 0
    while at < size and (head := read(at, 25)).startswith(b"\x06\x0e\x2b\x34"):
        if len(head) < 17:
            return True
        extra = head[16] & 0x7F if head[16] & 0x80 else 0
        at += 17 + extra + (int.from_bytes(head[17 : 17 + extra]) if extra else head[16])
    return at > size


def _caf(read: Read, size: int) -> bool:
    at = 8
    while at + 12 <= size and (length := int.from_bytes(read(at + 4, 8), signed=True)) >= 0:
        at += 12 + length
    return at > size


def _y4m(read: Read, size: int) -> bool:
    header = read(0, 512).partition(b"\n")[0]
    fields = {field[:1]: field[1:] for field in header.split()}
    layout = re.fullmatch(rb"(420|422|444|mono)(?:jpeg|mpeg2|paldv|p?(\d+))?", fields.get(b"C", b"420"))
    if not layout or not (fields.get(b"W", b"").isdigit() and fields.get(b"H", b"").isdigit()):
        return False
    width, height = int(fields[b"W"]), int(fields[b"H"])
    half = (width + 1) // 2
    chroma = {b"420": half * ((height + 1) // 2), b"422": half * height, b"444": width * height}.get(layout[1], 0)
    frame = len(b"FRAME\n") + (width * height + 2 * chroma) * (2 if layout[2] else 1)
    return (size - len(header) - 1) % frame != 0
