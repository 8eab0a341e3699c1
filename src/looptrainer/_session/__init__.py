"""What `TrainingSession` adds to the loop."""
