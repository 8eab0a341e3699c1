"""All that differs between releases of transformers, accelerate and torch, as version-free functions.

This is the only way into `looptrainer._compat`. It is not part of the public API.
"""

from looptrainer._compat.adapters import (
    active_adapter,
    adapter_state,
    adapters_in_use,
    add_saved_adapter,
    has_default_configuration,
    merged_layers,
    plain_lora,
    set_adapter_state,
)
from looptrainer._compat.attention import (
    ATTENTION_KEYWORD,
    attention_function,
    attention_replaced,
    attention_restored,
    replaces_attention,
    variable_length_kernel,
)
from looptrainer._compat.callbacks import (
    admit_new_callbacks,
    callback_states,
    fire_late_save,
    is_jit_handler,
    restore_callbacks,
)
from looptrainer._compat.data import (
    fetch_window,
    recount,
    replay_finished_epochs,
    set_epoch,
    share_factor,
    start_epoch,
    without_first_batches,
)
from looptrainer._compat.data_parallel import count_over_all_gpus, count_shared_by_gpus, on_one_device
from looptrainer._compat.deepspeed import (
    enable_engine_overflow_check,
    engine_division_undone,
    engine_overflowed,
    engine_skipped,
    engine_updates,
)
from looptrainer._compat.ending import conclude, finish_push, remove_neftune
from looptrainer._compat.evaluation import (
    callbacks_silenced,
    counted_as,
    evaluation_arguments,
    evaluation_count,
    evaluation_loop_chosen,
    full_precision_kept,
    gathering_replaced,
    generation_replaced,
    getter_replaced,
    has_training_options,
    metric_functions_replaced,
    prediction_with,
    shard_filled_from,
)
from looptrainer._compat.features import FEATURES
from looptrainer._compat.generation import generating, stop_signal
from looptrainer._compat.jobs import (
    device_arguments,
    expose_head_bias,
    job_arguments,
    keep_differentiable,
    mixed_precision,
    runs_jobs,
    runs_preference_jobs,
    runs_sharded_jobs,
    sharding_arguments,
)
from looptrainer._compat.loaders import (
    before_loaders_prepared,
    change_loader,
    first_batch,
    forget_position,
    in_saved_order,
    order_follows_batch_size,
    order_of,
    overrides_resumed_dataloader,
    seed_replaced,
    shards_itself,
)
from looptrainer._compat.models import (
    autocasts,
    drops_first_label,
    in_backward_pass,
    predicts_next_token,
    processor,
    tokenizer,
    trains_plainly,
    without_cache,
)
from looptrainer._compat.parallel import (
    has_sharding_back_end,
    reshard,
    shards_sequences,
    splits_layers,
    splits_model,
    whole_state,
)
from looptrainer._compat.releases import coverage, installed
from looptrainer._compat.reporting import (
    count_tokens_after,
    count_tokens_before,
    counted_input,
    evaluate,
    evaluate_on_start,
    evaluates_on_start,
    evaluation_routed,
    log_evaluate_save,
    reports_when_idle,
    tokens_seen,
)
from looptrainer._compat.saving import (
    chooses_saved_tensors,
    deferred_states,
    large_files_deferred,
    listed_by_subclass,
    on_save_replaced,
    overrides_rotation,
    push_replaced,
    rotation_withheld,
    run_overridden_rotation,
    save_checkpoint_replaced,
    save_redirected,
    save_weights_replaced,
    subclass_best,
    weights_on_each_node,
)
from looptrainer._compat.scaler import (
    note_overflow,
    optimizers,
    scaler_findings,
    scaler_replaced,
    schedule_moves_on_overflow,
)
from looptrainer._compat.scaling import (
    backward_divisor,
    count_argument,
    count_keyword,
    data_parallel_size,
    declared_scaling,
    has_loss_function,
    loss_is_share,
    mean_loss,
    model_gets_count,
    own_step_divisor,
    own_step_log_factor,
    short_window_fault,
    trainers_weight,
    training_step_factor,
)
from looptrainer._compat.signatures import (
    accept_other_signatures,
    call_trainer,
    named_arguments,
    with_any_signature,
    withheld,
)
from looptrainer._compat.step import (
    add_loss,
    adopt_optimizer,
    clip_grad_norm,
    fire,
    gradient_sync,
    is_out_of_memory,
    learning_rate,
    sharded_tensors_allowed,
    steps_on_metric,
    sync_fault,
)
from looptrainer._compat.swaps import (
    backward_replaced,
    batch_sampler_replaced,
    compute_loss_replaced,
    forward_replaced,
    hooks_replaced,
    hydra_config_set,
    hydra_logger_disabled,
    input_copies_noted,
    label_smoother_replaced,
    log_replaced,
    loss_without_labels,
    next_train_call_skipped,
    outputs_observed,
    own_backward_replaced,
    prediction_step_replaced,
    prepare_inputs_replaced,
    size_remembered,
    source_replaced,
    train_begin_replaced,
    warmup_steps_replaced,
    weight_replaced,
    worker_seed_not_drawn,
    workers_started_with,
)
from looptrainer._compat.tracing import (
    as_probe,
    backbone_of,
    current_function_mode,
    hides_indexing,
    is_accumulation_count,
    is_compiled,
    is_compiling,
    is_plain_tensor,
    is_process_count,
    model_for_probe,
    next_node_number,
    node_number,
    numbers_nodes,
    outermost_eager_module,
    prepare_inputs_anew,
    real_accumulation_steps,
    show_indexing,
    shown_as_whole_window,
    untraceable_module,
)
from looptrainer._compat.trainer_setup import (
    TrainerSetup,
    apply_arguments,
    ensure_scheduler,
    has_constant_schedule,
    length_known,
    load_optimizer,
    prepare,
    reason_for_trainer_loop,
    resumed_batch_size,
    start_without_data,
)
from looptrainer._compat.trl import (
    counters_restored,
    defined_by,
    foreign_method,
    fused_logprobs,
    fuses_head,
    is_fused_call,
    is_sft,
    library_attributes,
    library_averages_rows,
    load_subclass_state,
    may_detach_outputs,
    needs_whole_groups,
    refuses_outputs,
    rounds_base_weights,
    subclass_state,
)
from looptrainer._compat.weights import (
    converted_weights,
    engine_loads_weights,
    load_without_code,
    shards_weights,
)
from looptrainer._compat.wrappers import add_inner_columns, keys_to_ignore, look_inside_wrappers
