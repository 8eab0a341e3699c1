"""Fine-tuning jobs under FSDP, on two real processes."""

import pytest
import torch
from accelerate import DistributedType, PartialState

from looptrainer import compat
from looptrainer.finetune import _trainer
from tests.finetune.test_kinds import PAIRS, PREFERENCES
from tests.harness import jobs
from tests.harness.jobs import config, finished, jsonl, stop_at, sums
from tests.harness.ranks import on_two_ranks

pytestmark = pytest.mark.skipif(not compat.runs_sharded_jobs(), reason="fsdp needs transformers 5")


@pytest.fixture
def _sharding_on_a_cpu(monkeypatch):
    """accelerate would silently use DDP there."""
    build, check = _trainer.arguments, _trainer._check_sharding

    def arguments(config, *rest):
        args = build(config, *rest)
        if config.fsdp:
            PartialState._shared_state.update(distributed_type=DistributedType.MULTI_GPU, device=torch.device("cpu"))
        return args

    def check_sharding(trainer, config):
        assert bool(trainer.is_fsdp_enabled) == config.fsdp
        check(trainer, config)

    monkeypatch.setattr(_trainer, "arguments", arguments)
    monkeypatch.setattr(_trainer, "_check_sharding", check_sharding)


@pytest.mark.usefixtures("_sharding_on_a_cpu")
@pytest.mark.parametrize(
    ("method", "rows"), [("lora", sums(40)), ("full", sums(40)), pytest.param("lora", PAIRS, marks=PREFERENCES)]
)
def test_a_sharded_job_stops_resumes_and_equals_one_under_ddp(method, rows):
    model, data = jobs.save_language_model("base", tie_word_embeddings=True), jsonl(rows)
    settings = {"method": method, "max_steps": 4, "eval_steps": 2, "merge": method == "lora"}
    sharded = config(model, data, fsdp=True, **settings)
    plain = on_two_ranks(lambda rank: finished(config(model, data, output_dir="ddp", **settings))[-1].eval_loss)
    assert on_two_ranks(lambda rank: finished(sharded, stop_at(1))[-1].state) == ["stopped"] * 2
    assert on_two_ranks(lambda rank: finished(sharded)[-1].eval_loss) == pytest.approx(plain, rel=1e-5)
    first, expected, got = map(jobs.weights, (model, "ddp", "out"))
    assert expected.keys() == got.keys()
    update, error = (sum((expected[name] - each[name]).square().sum() for name in got) for each in (first, got))
    assert error < 1e-5 * update
