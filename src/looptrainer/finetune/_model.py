"""Make the base model ready to train: its precision, quantisation, adapter and frozen parts."""

from __future__ import annotations

import gc
from typing import Any

import peft
import torch
import transformers
from accelerate.utils.memory import clear_device_cache
from peft.utils.integrations import dequantize_module_weight
from transformers.pytorch_utils import Conv1D

from looptrainer import compat
from looptrainer._utils.errors import UsageError, nearest
from looptrainer._utils.models import tokenizer_of
from looptrainer.finetune._base import PretrainedSource
from looptrainer.finetune._config import FinetuneConfig, as_tuple
from looptrainer.finetune._progress import ProgressChannel


def trainable(
    base: PretrainedSource, config: FinetuneConfig, args: Any, channel: ProgressChannel, resumes: bool
) -> Any:
    """Load the model, and add its adapter or freeze the parts that are not trained."""
    compute_dtype = torch.float32
    if args.bf16:
        compute_dtype = torch.bfloat16
    elif args.fp16:
        compute_dtype = torch.float16
    # Weights that are trained stay in float32: an update is often too small to change one of 16 bits.
    options: dict[str, Any] = {"dtype": compute_dtype if config.method == "lora" else torch.float32}
    if config.load_in_4bit:
        options["device_map"] = {"": "cpu" if args.device.type == "cpu" else args.device}
        options |= in_4_bits(compute_dtype)
    transformers.set_seed(config.seed)
    model = base.weights(**options)
    compat.keep_differentiable(model)
    if config.packing:
        _check_packing(model)
    if config.method == "full":
        merged = base.with_adapter(model, is_trainable=False).merge_and_unload() if base.adapter else model
        vars(merged).pop("peft_config", None)
        return _partly_frozen(merged.requires_grad_(True) if base.adapter else merged, config)
    if base.adapter:
        return base.with_adapter(model, is_trainable=True)
    new_ids = tokenizer_of(base.processor).convert_tokens_to_ids(list(config.new_tokens))
    adapted = peft.get_peft_model(model, _lora(model, config, new_ids))
    if config.use_loftq and not resumes:
        channel.publish(message="Fitting the adapter to the 4-bit rounding (LoftQ)")
        _apply_loftq(model, base.weights(dtype="auto"), channel)
    return adapted


def in_4_bits(compute_dtype: torch.dtype) -> dict[str, Any]:
    """The keyword for loading a model so."""
    settings = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": compute_dtype}
    return {"quantization_config": transformers.BitsAndBytesConfig(**settings)}  # type: ignore[arg-type,unused-ignore]


def free_memory() -> None:
    gc.collect()
    clear_device_cache()


def _language_parts(model: Any) -> set[torch.nn.Module]:
    """The head, and all of the innermost model that embeds the tokens."""
    embedding = model.get_input_embeddings()
    models = (module for module in model.modules() if isinstance(module, transformers.PreTrainedModel))
    *_, innermost = (each for each in models if any(module is embedding for module in each.modules()))
    return {*innermost.modules(), model.get_output_embeddings()}


def _partly_frozen(model: Any, config: FinetuneConfig) -> Any:
    if is_quantised(model):
        raise UsageError(f"{config.model} is stored quantised, so only an adapter can be trained. Use method 'lora'.")
    language = _language_parts(model)
    for module in model.modules():
        if not (config.tune_language if module in language else config.tune_vision):
            for parameter in module.parameters(recurse=False):
                parameter.requires_grad_(False)
    return model


def _embedding_settings(model: Any, config: FinetuneConfig, new_ids: list[int]) -> dict[str, Any]:
    """An output layer that is tied to the embeddings stays so, and PEFT then trains both through one name."""
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    names = [next(name for name, module in model.named_modules() if module is layer) for layer in layers]
    is_tied = layers[0].weight is layers[1].weight
    if config.tune_embeddings:
        return {"modules_to_save": [name.rpartition(".")[2] for name in names], "ensure_weight_tying": is_tied}
    return {"trainable_token_indices": dict.fromkeys(names[: 2 - is_tied], new_ids)} if new_ids else {}


def _lora(model: Any, config: FinetuneConfig, new_ids: list[int]) -> Any:
    alpha: Any = config.lora_alpha or 2 * config.lora_rank
    return peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=config.lora_rank,
        lora_alpha=int(alpha) if alpha == int(alpha) else alpha,
        lora_dropout=config.lora_dropout,
        use_rslora=config.use_rslora,
        target_modules=_targets(model, config),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        revision=config.revision,
        **_embedding_settings(model, config, new_ids),
    )


def _targets(model: Any, config: FinetuneConfig) -> str | list[str]:
    wanted, modules = as_tuple(config.target_modules), dict(model.named_modules())
    everywhere = config.tune_vision and config.tune_language and config.tune_attention and config.tune_mlp
    head, linear = model.get_output_embeddings(), (torch.nn.Linear, Conv1D)
    names = [name for name, module in modules.items() if isinstance(module, linear) and module is not head]
    if wanted != ("all-linear",):
        for each in wanted:
            if not any(f".{name}".endswith(f".{each}") for name in names):
                known = sorted({name.rpartition(".")[2] for name in names})
                raise UsageError(
                    f"target_modules has {each!r}, but the layers that can be adapted are {', '.join(known)}."
                    + nearest(each, known)
                )
        names = [name for name in names if f".{name}".endswith(tuple(f".{each}" for each in wanted))]
    if everywhere:
        return "all-linear" if wanted == ("all-linear",) else list(wanted)
    language = _language_parts(model)
    attending = (module for module in modules.values() if type(module).__name__.lower().endswith(("attention", "attn")))
    attention = {part for module in attending for part in module.modules()}
    names = [name for name in names if (config.tune_language if modules[name] in language else config.tune_vision)]
    names = [name for name in names if (config.tune_attention if modules[name] in attention else config.tune_mlp)]
    if not names:
        raise UsageError("No layer of target_modules is left after the tune_ switches. Turn one of those on.")
    return names


@torch.no_grad()
def _apply_loftq(model: Any, exact: Any, channel: ProgressChannel) -> None:
    """Initialise the adapter with one step of LoftQ.

    PEFT's version leaves out the adapter's scale, and finds no weight that was renamed on loading.
    """
    for name, layer in model.named_modules():
        if "lora_A" in layer._modules and not layer.base_layer.weight.is_floating_point():
            channel.check()
            down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
            original = exact.get_submodule(name)
            weight = original.weight.T if isinstance(original, Conv1D) else original.weight
            lost = weight.to(up.device).float() - dequantize_module_weight(layer.base_layer).to(up.device).float()
            left, values, right = torch.linalg.svd(lost, full_matrices=False)
            rank = min(len(down), len(values))
            roots = (values[:rank] / layer.scaling["default"]).sqrt()
            up[:, :rank], down[:rank] = left[:, :rank] * roots, right[:rank] * roots[:, None]


def _check_packing(model: Any) -> None:
    """Raise if packed examples would see each other: the second's logits must have no gradient at the first."""
    embedded: list[torch.Tensor] = []

    def note(module: Any, args: Any, output: torch.Tensor) -> torch.Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    ids = torch.arange(6, device=model.device)[None] + len(model.get_input_embeddings().weight) // 2
    with model.get_input_embeddings().register_forward_hook(note):
        logits = model(input_ids=ids, position_ids=torch.arange(6).to(ids)[None] % 3, use_cache=False).logits
    (gradient,) = torch.autograd.grad(logits[0, 3:].float().square().sum(), embedded[0])
    if gradient.reshape(6, -1)[:3].any():
        raise UsageError(
            f"In a {type(model).__name__} packed examples would see each other. Turn packing off: padding is skipped "
            "anyway wherever that is exact."
        )


def is_quantised(model: Any) -> bool:
    return getattr(model, "hf_quantizer", None) is not None


def dequantised(model: Any) -> Any:
    """Dequantise the model on the CPU, as the device may be too small for the result."""
    model = model.to("cpu").dequantize()
    vars(model).pop("peft_config", None)
    return model
