"""Checkpoints: saving them whole, choosing one to resume, and what looptrainer adds to stock's files."""
