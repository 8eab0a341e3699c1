"""The distributed modes that run on a CPU."""

import dataclasses

import torch
from accelerate import DistributedType, PartialState

from tests.harness import stock
from tests.harness.case import DEFAULTS, Case
from tests.harness.tasks import collate


def _fsdp(version, state):
    config = {"version": version, "fsdp_version": version, "state_dict_type": state, "sync_module_states": False}
    return {
        "fsdp": "full_shard auto_wrap",
        "fsdp_config": {**config, "transformer_layer_cls_to_wrap": ["LlamaDecoderLayer"]},
    }


def _zero(stage):
    zero = {"stage": stage, "reduce_bucket_size": 10**4, "allgather_bucket_size": 10**4}
    if stage == 3:
        zero |= {"stage3_param_persistence_threshold": 0, "stage3_gather_16bit_weights_on_model_save": True}
    auto = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    config = {"zero_optimization": zero, "zero_allow_untested_optimizer": True, "bf16": {"enabled": "auto"}}
    return {"deepspeed": {**config, **dict.fromkeys(auto, "auto")}}


MODES = {
    "DDP": dict,
    "FSDP 2, full": lambda: _fsdp(2, "FULL_STATE_DICT"),
    "FSDP 2, sharded": lambda: _fsdp(2, "SHARDED_STATE_DICT"),
    "FSDP 1": lambda: _fsdp(1, "SHARDED_STATE_DICT"),
    **{f"ZeRO {stage}": lambda stage=stage: _zero(stage) for stage in (1, 2, 3)},
}


@dataclasses.dataclass(frozen=True)
class ModeCase(Case):
    """52 rows on two processes make windows of 3, 3 and 1."""

    task: str = "causal"
    rows: int = 52
    mode: str = "DDP"

    def build(self, base):
        model = self.model()
        args = stock.arguments(**{**DEFAULTS, **MODES[self.mode](), **self.options})
        if self.mode.startswith("FSDP"):  # accelerate would silently use DDP on a CPU
            PartialState._shared_state.update(distributed_type=DistributedType.MULTI_GPU, device=torch.device("cpu"))
        parts = {"train_dataset": self.data(), "eval_dataset": self.data()[:8], "data_collator": collate}
        return self.subclass(base)(model=model, args=args, **{**parts, **self.extras(model)})


def assert_really(mode, trainer):
    model = trainer.model_wrapped
    assert trainer.args.world_size == torch.distributed.get_world_size() == 2
    if mode == "DDP":
        assert isinstance(model, torch.nn.parallel.DistributedDataParallel)
    elif mode == "FSDP 1":
        assert isinstance(model, torch.distributed.fsdp.FullyShardedDataParallel)
    elif mode.startswith("FSDP"):
        assert isinstance(model, torch.distributed.fsdp.FSDPModule)
        assert any(hasattr(parameter, "to_local") for parameter in model.parameters())
    else:
        assert (type(model).__name__, model.zero_optimization_stage()) == ("DeepSpeedEngine", int(mode[-1]))


def whole_weights(trainer):
    """Gathered from both processes."""
    model = trainer.model_wrapped
    if trainer.is_deepspeed_enabled:
        from deepspeed.utils import safe_get_full_fp32_param

        values = [safe_get_full_fp32_param(parameter) for parameter in trainer.model.parameters()]
    elif isinstance(model, torch.distributed.fsdp.FullyShardedDataParallel):
        with model.summon_full_params(model):
            values = [parameter.detach().clone() for parameter in model.parameters()]
    else:
        values = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]
    return torch.cat([value.detach().flatten() for value in values])
