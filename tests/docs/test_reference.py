import inspect
import re

import pytest

import latentstore as ls
from tests.docs.pages import FENCE, PAGES

CALLS = [getattr(ls, name) for name in ls.__all__ if not name.endswith(("Error", "Warning"))]
METHODS = [ls.Writer.add, ls.Clip.read, ls.Clip.starts, ls.Store.table, ls.Store.stats, ls.Store.read_static]


@pytest.fixture(scope="module")
def words_in_code():
    texts = [page.read_text() for page in PAGES]
    code = [found["code"] for text in texts for found in FENCE.finditer(text)]
    code += [quoted for text in texts for quoted in re.findall(r"`([^`]+)`", FENCE.sub("", text))]
    return set(re.findall(r"\w+", " ".join(code)))


@pytest.mark.parametrize("call", CALLS + METHODS, ids=lambda call: call.__qualname__)
def test_the_manual_names_every_public_call_and_argument(call, words_in_code):
    assert {call.__name__, *inspect.signature(call).parameters} - {"self"} - words_in_code == set()
