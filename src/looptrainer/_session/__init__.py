"""The parts of `TrainingSession`: batching, gradient accumulation, RNG isolation, saving, loading and export."""
