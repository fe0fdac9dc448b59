"""What every `import LAYOUT` has in common: STORE, and the pipeline's options."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from latentstore.cli import options, running

if TYPE_CHECKING:
    from latentstore.ingest.maker import Maker
    from latentstore.ingest.sources import Source
    from latentstore.storage.location import Location


@dataclass(frozen=True)
class Import:
    """The shared options, parsed. `source_options` open the layout's files."""

    store: Location
    source_options: dict[str, Any]
    flags: running.RunFlags

    def execute(self, source: Source, maker: Maker, **run_fields: Any) -> None:
        """Run the pipeline and report on it. Exits unless every clip is done."""
        running.execute(
            source, maker, self.store, self.flags, source_options=self.source_options, action="import", **run_fields
        )


def _parse_shared(
    store: options.StoreUrl,
    workers: running.Workers = None,
    device: options.Device = "auto",
    ray: running.Ray = None,
    shard: running.Shard = None,
    replace: running.Replace = None,
    dry_run: running.DryRun = False,
    failures: running.Failures = None,
    decode_timeout: running.DecodeTimeout = running.DECODE_TIMEOUT,
    storage_option: options.StorageOptions = None,
    source_option: running.SourceOptions = None,
    json: options.Json = False,
) -> Import:
    from latentstore.storage.location import Location

    flags = running.RunFlags(workers, ray, shard, replace, device, dry_run, failures, decode_timeout, json)
    location = Location(store, options.storage(storage_option))
    return Import(location, options.storage(source_option or storage_option), flags)


def import_command(function: Callable[..., None]) -> Callable[..., None]:
    """Turns `function(run: Import, source, own options...)` into a command: SOURCE, STORE, its options, the shared."""
    _, *own = inspect.signature(function, eval_str=True).parameters.values()
    shared = inspect.signature(_parse_shared, eval_str=True).parameters

    @functools.wraps(function)
    def command(**values: Any) -> None:
        function(_parse_shared(**{name: values.pop(name) for name in shared}), **values)

    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in (*own, *shared.values())]
    command.__dict__["__signature__"] = inspect.Signature(parameters)
    command.__annotations__ = {each.name: each.annotation for each in parameters}
    return command
