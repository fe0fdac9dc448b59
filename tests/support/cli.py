"""Running the command line in this process, through its real entry point."""

import contextlib
import io
import json
from dataclasses import dataclass

from latentstore.cli import main


@dataclass(frozen=True)
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def run(*args, status=0):
    """Fails unless the command exits with `status`; None accepts any."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            main([str(arg) for arg in args])
        except SystemExit as stop:
            result = Result(stop.code or 0, out.getvalue(), err.getvalue())
    assert status in (None, result.status), result
    return result


def s3_flags(s3):
    return [part for key, value in s3.options.items() for part in ("--storage-option", f"{key}={value}")]
