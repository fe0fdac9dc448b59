"""Looking after a store: its history and tags, removal, verification, garbage collection and repair."""
