"""What looptrainer adds to stock's checkpoints."""
