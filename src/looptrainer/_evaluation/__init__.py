"""Make `evaluate()` and `predict()` give the same results however the rows are batched, and change nothing.

Trainer's `evaluation_loop` and `prediction_step` still do the work. `loop.py` is the way in.
"""
