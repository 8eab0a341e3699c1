"""Record one update with torch's profiler. Open the trace in Perfetto or at chrome://tracing."""

from pathlib import Path

import toy
from torch.profiler import profile, record_function

from looptrainer import LoopTrainer


class Profiled(LoopTrainer):
    step_to_trace = 3  # The first step includes set-up, so trace a later one.

    def run_step(self, run, window):
        if self.state.global_step + 1 != self.step_to_trace:
            return super().run_step(run, window)
        with profile(record_shapes=True) as profiler:
            super().run_step(run, window)
        trace = Path(self.args.output_dir, f"trace-{self.args.process_index}.json")
        trace.parent.mkdir(parents=True, exist_ok=True)
        return profiler.export_chrome_trace(str(trace))

    def compute_gradients(self, run, window):
        with record_function("compute_gradients"):
            return super().compute_gradients(run, window)


if __name__ == "__main__":
    trainer = toy.trainer(Profiled)
    trainer.train()
    print(f"The trace is in {trainer.args.output_dir}.")
