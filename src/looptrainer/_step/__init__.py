"""The parts of one update: micro-batches, loss scaling, replay and the check for NaNs."""
