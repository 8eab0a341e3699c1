"""What the installed stock Trainer offers and where it is wrong. Kept apart from the package's own compat layer.

`test_gradients.py` holds `wrong_gradient` against a plain torch loop, so this table can't hide a difference.
"""

import dataclasses

import pytest
import transformers
from packaging.version import Version

RELEASE = Version(Version(transformers.__version__).base_version)
OPTIONS = {field.name for field in dataclasses.fields(transformers.TrainingArguments)}


def since(version):
    return Version(version) <= RELEASE


def between(first, end):
    return since(first) and not since(end)


def needs(version, feature):
    return pytest.mark.skipif(not since(version), reason=f"{feature}: from transformers {version}")


LLAMA_IN_BF16 = pytest.mark.skipif(between("4.36", "4.43"), reason="with this release's torch, fails on the CPU")


def arguments(kind=transformers.TrainingArguments, **options):
    """TrainingArguments from today's option names."""
    for name, other in (
        ("eval_strategy", "evaluation_strategy"),
        ("gradient_checkpointing", "activation_checkpointing"),
    ):
        if name in options and name not in OPTIONS:
            options[other] = options.pop(name)
    return kind(**options)


def weighs_by_token(task):
    return task == "causal" and since("4.46")


def drops_count(task):
    """The model has **kwargs, so stock takes its mean loss for a share of the window."""
    return task in ("classifier", "seq2seq") and since("5.0")


def faults_cancel(task):
    """These releases divide once too often, which makes up for such a model in a full window."""
    return drops_count(task) and between("5.2", "5.5.4")


def wrong_gradient(task, *, short_window=False, stream=False, smoothing=False):
    """Whether stock's accumulated gradient differs from the plain loop's."""
    by_token = weighs_by_token(task)
    if task in ("causal", "seq2seq") and not by_token:  # It gives batches with different numbers of labels one weight.
        return True
    if drops_count(task) and not (smoothing and since("5.15")):
        return short_window or not faults_cancel(task)
    if between("5.2", "5.5.4") or (smoothing and by_token and not since("5.15")):
        return True
    if between("4.47", "4.47.1") or between("4.48", "4.48.1") if by_token else between("4.46", "4.48"):
        return True
    if short_window and stream:
        return not since("5.27.1")
    return short_window and not since("4.52" if by_token else "4.55")
