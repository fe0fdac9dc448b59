"""Byte counts as people write them."""

import math
import numbers
import re
from fractions import Fraction

from latentstore.errors import UsageError

_PREFIXES = "KMGTP"
_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([KMGTP])(I)?)?B?\s*")


def parse_size(value: int | float | str, what: str) -> int:
    """Bytes in `value`: a number, or text such as "20GB" (powers of 1000) or "1.5 GiB" (powers of 1024).

    `what` names the parameter in the error.
    """
    if isinstance(value, str):
        if match := _SIZE.fullmatch(value.upper().replace("_", "")):
            number, prefix, binary = match.groups()
            power = _PREFIXES.index(prefix) + 1 if prefix else 0
            return int(Fraction(number) * (1024 if binary else 1000) ** power)
    elif isinstance(value, numbers.Real) and not isinstance(value, bool) and 0 <= value < math.inf:
        return int(value)
    raise UsageError(f"{what}={value!r} is not a size; give a number of bytes, or text such as '500MB' or '20GiB'")


def format_size(n: int | float) -> str:
    """`n` bytes in powers of 1000, such as "512 B" or "9.4 MB"."""
    if abs(n) < 999.5:
        return f"{n:.0f} B"
    power = next((power for power in range(1, 5) if abs(n) < 999.95 * 1000**power), 5)
    return f"{n / 1000**power:.1f} {_PREFIXES[power - 1]}B"
