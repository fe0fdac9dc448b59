import numpy as np

import latentstore as ls


def test_dates_in_nanoseconds_stay_dates_alone_and_in_an_array(tmp_path):
    dates = np.array(["2020-01-02T03:04:05", "NaT"], "datetime64[ns]")
    with ls.Writer(tmp_path) as writer:
        writer.add("a", {"x": np.arange(3)}, fps=1, meta={"one": dates[0], "all": dates})
    assert ls.open(tmp_path)["a"].meta == {"one": "2020-01-02T03:04:05", "all": ["2020-01-02T03:04:05", None]}
