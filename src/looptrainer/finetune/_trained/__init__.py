"""The commands for a model that has been trained: `chat`, `evaluate` and `export`."""
