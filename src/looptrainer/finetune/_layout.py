"""The names of what a job writes into its output folder."""

from fnmatch import fnmatch

RECORD, CONFIG, CHAT_SETTINGS = "finetune.json", "finetune.yaml", "chat_settings.json"
EVALUATION_ROWS = "_evaluation_rows"  # Uploads by Trainer leave out names that begin with an underscore.
# A `MERGED` model is a whole one, also if it was trained in full. The kind that the top doesn't hold
# is in a subfolder of this name.
ADAPTER, MERGED = "adapter", "merged"
EARLIER = "earlier-"
# If a folder has one of these but no record, they are someone else's, and a job would overwrite them.
OVERWRITTEN: tuple[str, ...] = CONFIG, "checkpoint-*", "*.safetensors", "*config.json", "tokenizer*", "README.md"
OVERWRITTEN += "metrics.csv", "loss.png"
# A run is these, and the files of its models.
_OF_THE_RUN = "checkpoint-*", "metrics.csv", "loss.png", "README.md", "tensorboard", "wandb", CONFIG, EVALUATION_ROWS
_OF_A_MODEL = "*.safetensors.index.json", "vocab.json", "vocab.txt", "merges.txt", "*tokens*.json", "chat_template.*"
_OTHERS = RECORD, ADAPTER, MERGED, f"{EARLIER}*", "_looptrainer*"


def is_of_the_run(name: str) -> bool:
    return any(fnmatch(name, pattern) for pattern in _OF_THE_RUN)


def is_written_by_job(name: str) -> bool:
    return any(fnmatch(name, pattern) for pattern in (*OVERWRITTEN, *_OF_THE_RUN, *_OF_A_MODEL, *_OTHERS))
