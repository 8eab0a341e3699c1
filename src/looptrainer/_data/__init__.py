"""Turns a dataloader into windows of micro-batches, and restores the position in the data on a resume."""
