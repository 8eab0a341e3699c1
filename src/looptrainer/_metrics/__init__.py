"""What is counted, logged and sampled during training and evaluation."""
