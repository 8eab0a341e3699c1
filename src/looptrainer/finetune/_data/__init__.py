"""From files and datasets to examples in tokens."""
