"""`LoopOptions(unpad=True)`: compute the same gradient from fewer tokens, by skipping padding and unused logits."""
