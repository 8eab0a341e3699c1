"""The names of what a job writes into its output folder."""

from fnmatch import fnmatch

RECORD = "finetune.json"
# The one of these two that the folder's top doesn't hold is in a subfolder of this name.
ADAPTER, MERGED = "adapter", "merged"
EARLIER = "earlier-"
# If a folder has one of these but no record, they are someone else's, and a job would overwrite them.
OVERWRITTEN = "checkpoint-*", "*.safetensors", "*config.json", "tokenizer*", "README.md", "metrics.csv", "loss.png"
_OTHERS = RECORD, "*.safetensors.index.json", "vocab.*", "merges.txt", "*tokens*.json", "chat_template.*", "*.jinja"
_FOLDERS = ADAPTER, MERGED, f"{EARLIER}*", "tensorboard", "wandb", "_looptrainer*"


def is_written_by_job(name: str) -> bool:
    return any(fnmatch(name, pattern) for pattern in (*OVERWRITTEN, *_OTHERS, *_FOLDERS))
