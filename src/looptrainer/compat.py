"""All that differs between releases of transformers, accelerate and torch, as version-free functions.

This is the only way into `looptrainer._compat`. It is not part of the public API.
"""

from looptrainer._compat.adapters import (
    adapter_depends_on_base,
    adapter_settings,
    adapter_weights,
    base_tensors,
    configuration_of,
    converted_weights,
    lora_layers,
    merged,
    plain_lora,
)
from looptrainer._compat.architectures import (
    Task,
    adds_noise_by_length,
    attention_span,
    batch_dependence,
    carries_state,
    configurations,
    core_model,
    counts_rows,
    goes_by_position,
    padding_token,
    steady_length,
    task_of,
    updates_in_backward,
)
from looptrainer._compat.attention import (
    attention_function,
    attention_replaced,
    boundaries,
    flash_keywords,
    replaces_attention,
    variable_length_kernel,
)
from looptrainer._compat.callbacks import (
    admit_new_callbacks,
    callback_states,
    early_stoppers,
    fire_late_save,
    is_jit_handler,
    listens,
    restore_callbacks,
    would_stop_again,
)
from looptrainer._compat.data import (
    fetch_window,
    recount,
    replay_finished_epochs,
    set_epoch,
    start_epoch,
    without_first_batches,
)
from looptrainer._compat.ending import conclude, finish_push, remove_neftune
from looptrainer._compat.evaluation_data import counted_as, first_batches, real_rows
from looptrainer._compat.features import FEATURES
from looptrainer._compat.handover import (
    Handover,
    apply_arguments,
    count_updates,
    ensure_scheduler,
    prepare,
    reason_for_stock_loop,
    resumed_batch_size,
    spans_nodes,
)
from looptrainer._compat.jobs import (
    dequantised,
    device_arguments,
    generative_class,
    is_quantised,
    job_arguments,
    keep_differentiable,
    longest_input,
    mixed_precision,
    runs_jobs,
)
from looptrainer._compat.loaders import (
    Anatomy,
    anatomy,
    first_batch,
    forget_position,
    in_saved_order,
    is_worker_watch,
    named_parts,
    order_follows_batch_size,
    order_of,
    position_keeper,
    skips_in_own_way,
    starts_afresh,
    workers_hold_position,
)
from looptrainer._compat.models import (
    autocasts,
    bare_optimizer,
    can_generate,
    needs_closure,
    predicts_next_token,
    processor,
    saves_adapter,
    size_remembered,
    tokenizer,
    tokenizer_of,
    trains_plainly,
    uncompiled,
    watches_operations,
)
from looptrainer._compat.parallel import (
    backward_scaled,
    engine_divisor,
    engine_verdict,
    shards_sequences,
    splits_model,
    watch_engine,
)
from looptrainer._compat.peers import (
    counters_noted,
    foreign_method,
    fuses_head,
    is_sft,
    load_peer_state,
    may_detach_outputs,
    peer_state,
    refuses_outputs,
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
    best_metric_name,
    deferred_states,
    has_own_rotation,
    large_files_deferred,
    listed_by_subclass,
    rotate_own,
    rotation_withheld,
    save_redirected,
    subclass_best,
    weights_on_each_node,
)
from looptrainer._compat.scaling import (
    backward,
    backward_divisor,
    count_argument,
    count_delivered,
    count_keyword,
    counts_over_ranks,
    declared_scaling,
    has_loss_function,
    loss_is_share,
    mean_loss,
    model_gets_count,
    own_backward_divisor,
    own_backward_fault,
    own_backward_log_factor,
    rank_factor,
    short_window_fault,
    smoother_lacks_count,
    stock_divisors,
)
from looptrainer._compat.step import (
    add_loss,
    clip_gradients,
    clip_measured,
    clips_plainly,
    finish_scaler,
    fire,
    gradient_is_finite,
    gradient_norms,
    gradient_sync,
    is_out_of_memory,
    optimizer_state,
    scales_loss,
    start_scaler,
    step_optimizer,
    step_scheduler,
    sync_fault,
)
