"""What surrounds the steps: setting a run up, resuming it, and logging, evaluating and saving."""
