import re

import numpy as np
import pytest

import latentstore as ls


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ({"fps": 25}, {"fps": 25.0}, "fps: 25 -> 25.0"),
        ({"note": "a"}, {"note": "b", "crop": None}, "crop: unset -> None"),
        ({"settings": {"exact": True}}, {"settings": {"exact": False}}, "settings.exact: True -> False"),
    ],
)
def test_a_refused_encoder_is_always_told_how_it_differs(tmp_path, old, new, said):
    with ls.Writer(tmp_path) as writer:
        writer.add("a", {"x": ls.Stream(np.arange(3), provenance=old)}, fps=1)
        with pytest.raises(ls.ConflictError, match=re.escape(f"another encoder ({said});")):
            writer.add("b", {"x": ls.Stream(np.arange(3), provenance=new)}, fps=1)
