"""A self-paced curriculum: each epoch trains on the rows with the lowest loss, and on more rows than the last."""

import torch
import toy

from looptrainer import LoopTrainer


class Selection:
    def __init__(self):
        self.rows = []

    def state_dict(self):
        return {"rows": self.rows}

    def load_state_dict(self, state):
        self.rows = state["rows"]


@torch.no_grad()
def easiest_first(model, rows, collate):
    batches = ({key: value.to(model.device) for key, value in collate([row]).items()} for row in rows)
    return torch.stack([model.eval()(**batch).loss for batch in batches]).argsort().tolist()


class Curriculum(LoopTrainer):
    first_rows, rows_added = 64, 64

    def init_state(self, run):
        super().init_state(run)
        self.selection = Selection()
        self.register_state("selection", self.selection)

    def run_epoch(self, run):
        if run.position == 0:  # An epoch that is resumed part-way keeps its saved selection.
            order = easiest_first(self.model, self.train_dataset, self.data_collator)
            self.selection.rows = order[: self.first_rows + run.epoch * self.rows_added]
        rows = [self.train_dataset[index] for index in self.selection.rows]
        loader = torch.utils.data.DataLoader(rows, self.args.train_batch_size, collate_fn=self.data_collator)
        run.dataloader = self.accelerator.prepare(loader)
        super().run_epoch(run)


if __name__ == "__main__":
    toy.trainer(Curriculum).train()  # This sets max_steps, because the epochs differ in length.
