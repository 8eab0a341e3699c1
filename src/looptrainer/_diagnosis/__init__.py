"""`LoopTrainer.check()`, which begins in `check.py`, and the search for a bad step's cause, in `bad_step.py`.

A healthy run imports none of this.
"""
