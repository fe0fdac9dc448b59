"""What the importers have in common."""

from __future__ import annotations

from typing import Any


def imported(layout: str, **settings: Any) -> dict[str, Any]:
    """The provenance of tensors that were taken as they are. Their files do not say which model made them."""
    return {"kind": "imported", "model": {"name": "imported"}, "layout": layout, "settings": settings}
