"""Images with fewer levels than their bytes could hold. FFmpeg stretches those to full scale, which changes labels."""

from __future__ import annotations

import re

import numpy as np

from latentstore.media.container import FilePath, damaged, open_file

_HEAD_BYTES = 1 << 16
_GAP = rb"(?:\s|#[^\r\n]*+)++"
_NETPBM = re.compile(rb"P([2356])" + _GAP + rb"\d+" + _GAP + rb"\d+" + _GAP + rb"(\d{1,5})\s")
_GREY_PNG = re.compile(rb"\x89PNG.{8}IHDR.{8}([\x02\x04])\x00", re.DOTALL)


def unstretched(decoded: np.ndarray, path: FilePath, name: str) -> np.ndarray:
    """The numbers that a grey image file holds, given the uint8 or uint16 `[h, w]` that FFmpeg made of it."""
    with open_file(path, name) as file:
        head = file.read(_HEAD_BYTES)
        if png := _GREY_PNG.match(head):
            return decoded // (255 // (2 ** ord(png[1]) - 1))
        netpbm = _NETPBM.match(head)
        if not netpbm or int(netpbm[2]) in (255, 65535):
            return decoded
        # This stretch is rounded, and cannot be undone by arithmetic.
        channels = 3 if netpbm[1] in b"36" else 1
        count, stored = decoded.size * channels, decoded.dtype.newbyteorder(">")
        file.seek(netpbm.end())
        try:
            if netpbm[1] in b"23":
                samples = np.array(re.sub(rb"#[^\r\n]*", b"", file.read()).split()[:count]).astype(np.int64)
            else:
                samples = np.frombuffer(file.read(count * stored.itemsize), stored)
            return samples[::channels].reshape(decoded.shape).astype(decoded.dtype)
        except (ValueError, OverflowError):
            raise damaged(name, "its samples do not match its header") from None
