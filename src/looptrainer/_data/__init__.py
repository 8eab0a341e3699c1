"""The way from the dataloader to the windows, and back to the same place after a resume."""
