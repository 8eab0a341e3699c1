"""Checkpoints: saving them atomically, choosing one to resume, and what looptrainer adds to Trainer's files."""
