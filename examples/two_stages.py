"""Two stages: train the output layer alone, then unfreeze the rest with a new optimizer and schedule."""

import toy

from looptrainer import LoopTrainer


class TwoStages(LoopTrainer):
    first_steps = 20

    def begin_second_stage(self, run):
        self.model.requires_grad_(True)
        self.optimizer = self.lr_scheduler = None
        self.create_optimizer_and_scheduler(run.plan.max_steps - self.first_steps)

    def init_state(self, run):
        super().init_state(run)
        if self.state.global_step > self.first_steps:  # The run is being resumed in the second stage.
            self.begin_second_stage(run)

    def run_step(self, run, window):
        if self.state.global_step == self.first_steps:
            self.begin_second_stage(run)
        super().run_step(run, window)


def head_only(model):
    model.requires_grad_(False).get_output_embeddings().requires_grad_(True)
    return model


if __name__ == "__main__":
    toy.trainer(TwoStages, lambda: head_only(toy.language_model())).train()
