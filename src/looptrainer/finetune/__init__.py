"""Fine-tuning jobs: from a model's name and a data file to a trained model. They need the extra `[finetune]`."""

from looptrainer.finetune._config import FinetuneConfig
from looptrainer.finetune._examples import load_examples
from looptrainer.finetune._job import FinetuneJob
from looptrainer.finetune._progress import FinetuneProgress

__all__ = ["FinetuneConfig", "FinetuneJob", "FinetuneProgress", "load_examples"]
