"""Format 1: arrays, codecs, the catalog and read plans. `docs/format.md` is the specification."""
