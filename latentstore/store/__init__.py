"""Reading and writing clips: `Store`, `Clip`, `Writer`, and a store's upkeep."""
