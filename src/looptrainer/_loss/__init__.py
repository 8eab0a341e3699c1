"""Weight a micro-batch's loss so that a window gives the gradient of one large batch.

`weights.py` is the way in. docs/loss-weighting.md explains the mechanism.
"""
