"""Arguments and options that several commands share."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from latentstore.store.store import Store

StoreUrl = Annotated[str, typer.Argument(metavar="STORE", help="A folder, s3://bucket/prefix, or any fsspec URL.")]
StorageOptions = Annotated[
    list[str] | None,
    typer.Option(
        "--storage-option", metavar="KEY=VALUE", help="An fsspec option, such as endpoint_url=...; repeatable."
    ),
]
Version = Annotated[str | None, typer.Option("--version", metavar="NUMBER|TAG", help="Default: the latest.")]
Where = Annotated[
    str | None, typer.Option("--where", metavar="SQL", help='Only clips that match, as in "sync_c >= 8".')
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _known_device(device: str) -> str:
    from latentstore.encoders.runtime import check_device_name

    check_device_name(device)
    return device


Device = Annotated[
    str, typer.Option("--device", callback=_known_device, help="Where models run: auto, cpu, cuda, cuda:1, ...")
]


def storage(pairs: list[str] | None) -> dict[str, Any]:
    from latentstore.storage.options import parse_storage_options

    return parse_storage_options(pairs or [])


def open_store(url: str, pairs: list[str] | None, version: str | None = None) -> Store:
    from latentstore.store.store import open

    return open(url, version=version, storage_options=storage(pairs))
