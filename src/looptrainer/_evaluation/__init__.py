"""What looptrainer adds to an evaluation."""
