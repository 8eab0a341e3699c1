"""A script for a launcher to start: it resumes if it can, and dies on the second process at step KILL_AT."""

import os
import signal

import torch
from transformers import Trainer

from looptrainer import LoopTrainer
from looptrainer._utils.distributed import leave_group
from tests.harness.callbacks import calling
from tests.harness.modes import ModeCase, assert_really, whole_weights
from tests.harness.runs import history, steps_saved

case = ModeCase().but(ddp_backend="gloo", save_strategy="steps", save_steps=1, save_total_limit=1)
trainer = case.build(LoopTrainer)
if "KILL_AT" in os.environ and trainer.args.process_index == 1:
    trainer.add_callback(
        calling("on_substep_end", int(os.environ["KILL_AT"]), lambda: signal.raise_signal(signal.SIGKILL))
    )
trainer.train(resume_from_checkpoint=bool(steps_saved()))
assert_really("DDP", trainer)

stock = case.but(save_strategy="no").build(Trainer)
stock.train()
assert torch.equal(whole_weights(trainer), whole_weights(stock))
assert history(trainer) == history(stock)
leave_group()
