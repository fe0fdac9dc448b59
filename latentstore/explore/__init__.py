"""Looking at a store: lazy xarray, reprs, previews and the report. Reached through `Store`, `Clip` and the CLI."""
