import collections
import datetime
import os
import pickle
import pickletools

import numpy as np
import pytest

from latentstore.errors import MediaError
from latentstore.layouts.pickles import load_pickle

CUBE = np.arange(24, dtype=np.float16).reshape(2, 3, 4)
ARRAYS = {
    "c": CUBE,
    "fortran": np.asfortranarray(CUBE),
    "permuted": CUBE.transpose(1, 0, 2),
    "strided": CUBE[:, ::2],
    "big endian": CUBE.astype(">f4"),
    "empty": np.zeros((0, 3), np.int64),
    "no axes": np.array(True),
    "text": np.array(["a", "é猫"]),
}
PLAIN = [None, True, 2**70, 1.5, 2j, "é", b"", b"\xff\x00", bytearray(b"\x80"), (1, [2]), {3}, frozenset({4})]


def loaded(tmp_path, data):
    (tmp_path / "file").write_bytes(data)
    return load_pickle(tmp_path / "file", "the file")


def as_numpy_1(data):
    """The same pickle with numpy 1's module names, and no frames, whose lengths would then be wrong."""
    starts = [(op.name, at) for op, _, at in pickletools.genops(data)] + [("", len(data))]
    data = b"".join(data[at : starts[n + 1][1]] for n, (name, at) in enumerate(starts[:-1]) if name != "FRAME")
    for module in (b"multiarray", b"numeric"):
        new, old = b"numpy._core." + module, b"numpy.core." + module
        data = data.replace(bytes([0x8C, len(new)]) + new, bytes([0x8C, len(old)]) + old).replace(new, old)
    assert b"numpy.core." in data
    return data


@pytest.mark.parametrize("written_by", [bytes, as_numpy_1])
@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_plain_values_and_arrays_load_from_any_protocol_and_either_numpy(tmp_path, protocol, written_by):
    keyed = collections.defaultdict(list, {np.int64(3): collections.OrderedDict(x=np.float16(0.1), y=np.str_("s"))})
    plain, arrays, scalars = loaded(tmp_path, written_by(pickle.dumps((PLAIN, [ARRAYS], keyed), protocol)))
    assert plain == PLAIN and scalars == keyed and type(scalars[3]["x"]) is np.float16
    for name, array in ARRAYS.items():
        assert type(arrays[0][name]) is np.ndarray and arrays[0][name].dtype == array.dtype.newbyteorder("=")
        np.testing.assert_array_equal(arrays[0][name], array.astype(array.dtype.newbyteorder("=")), strict=True)


class Calls:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def test_anything_else_is_refused_by_name_and_does_not_run(tmp_path):
    refused = {
        "mkdir": Calls(os.mkdir, (str(tmp_path / "ran"),)),
        "datetime.date": datetime.date(2020, 1, 1),
        "numpy.dtype.'object'": np.array([1, None]),
        "numpy.dtype.'V": np.zeros(1, [("x", "f4")]),
        "call of numpy.ndarray": Calls(np.ndarray, ((1,), "f4")),
    }
    for name, value in refused.items():
        with pytest.raises(MediaError, match=f"the file needs .*{name}"):
            loaded(tmp_path, pickle.dumps([{"x": value}]))
    assert not (tmp_path / "ran").exists()


def test_a_cut_or_circular_pickle_is_a_clear_error(tmp_path):
    circle = []
    circle.append(circle)
    whole = pickle.dumps([CUBE])
    for data in (*(whole[:size] for size in range(0, len(whole), 7)), b"not a pickle", pickle.dumps(circle)):
        with pytest.raises(MediaError, match="the file is damaged"):
            loaded(tmp_path, data)
