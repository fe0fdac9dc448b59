import pytest

from latentstore.errors import UsageError
from latentstore.storage.options import Tuning, parse_storage_options, split_options


def test_command_line_options_are_typed_and_nested_but_keys_stay_text():
    pairs = ["anon=True", "key=1234", "secret=1e5", "client_kwargs.region_name=auto", "client_kwargs.verify=false"]
    assert parse_storage_options([*pairs, "endpoint_url=http://127.0.0.1/?a=b", 'config_kwargs={"a": 1}', "n=2"]) == {
        "anon": True,
        "key": "1234",
        "secret": "1e5",
        "client_kwargs": {"region_name": "auto", "verify": False},
        "endpoint_url": "http://127.0.0.1/?a=b",
        "config_kwargs": {"a": 1},
        "n": 2,
    }


@pytest.mark.parametrize("pairs", [["hunter2"], ["=hunter2"], ["a..b=hunter2"], ["a=hunter2", "a.b=1"]])
def test_malformed_options_are_refused_without_being_repeated(pairs):
    with pytest.raises(UsageError) as caught:
        parse_storage_options(pairs)
    assert "hunter2" not in str(caught.value)


def test_our_options_are_checked_and_kept_from_fsspec():
    assert split_options({"deadline_seconds": "5", "hedge": "no", "anon": True}, "s3") == (
        Tuning(deadline_seconds=5, hedge=False),
        {"anon": True},
    )
    for name, value in [("stall_seconds", 0), ("deadline_seconds", "soon"), ("direct", "perhaps")]:
        with pytest.raises(UsageError, match=name):
            split_options({name: value}, "s3")


def test_options_meant_for_one_protocol_do_not_reach_another():
    options = {"token": "for-s3", "hedge": False, "only_for": "s3"}
    assert split_options(options, "s3") == (Tuning(hedge=False), {"token": "for-s3"})
    assert split_options(options, "hf") == (Tuning(hedge=False), {})
