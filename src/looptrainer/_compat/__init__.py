"""The inside of the compat layer. `looptrainer.compat` is its front."""
