"""All that differs between releases of transformers, accelerate and torch, as version-free functions.

This is the only way into `looptrainer._compat`. It is not part of the public API.
"""

from looptrainer._compat.data import (
    batches_after,
    fetch_window,
    recount,
    replay_finished_epochs,
    set_epoch,
    start_epoch,
)
from looptrainer._compat.ending import conclude, finish_push, keep_only_best_checkpoint, remove_neftune
from looptrainer._compat.evaluation_data import first_batches, real_rows
from looptrainer._compat.features import FEATURES
from looptrainer._compat.handover import Handover, count_updates, ensure_scheduler, prepare, reason_for_stock_loop
from looptrainer._compat.models import (
    can_generate,
    counters_kept,
    needs_closure,
    predicts_next_token,
    saves_adapter,
    tokenizer,
    uncompiled,
)
from looptrainer._compat.releases import coverage, installed
from looptrainer._compat.reporting import (
    count_tokens_after,
    count_tokens_before,
    evaluate,
    evaluate_on_start,
    evaluation_routed,
    log_evaluate_save,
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
    stock_factors,
)
from looptrainer._compat.step import (
    add_loss,
    clip_gradients,
    finish_scaler,
    fire,
    gradient_sync,
    step_optimizer,
    step_scheduler,
    sync_fault,
)
