"""Turn files and datasets into tokenized examples."""
