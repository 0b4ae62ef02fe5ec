"""Where ranks wait for each other."""

from enum import StrEnum


class Label(StrEnum):
    """The name of a barrier. Errors say that a rank was waiting to reach it.

    A barrier whose name holds a module's path or an epoch's number has a plain string instead.
    """

    # In a training step, in this order. `begin_training_batch` holds one more, with the epoch in
    # its label. STEP_START needs tensor-parallel peers, and CLIPPING a limit.
    NEXT_BATCH = "the next training batch"
    STEP_START = "the start of a step"
    TRAINING_STEP_END = "the end of training_step"
    BACKWARD_START = "the start of a backward pass"
    BACKWARD_END = "the end of a backward pass"
    CLIPPING = "the clipping of gradients"
    OPTIMIZER_STEP = "an optimizer step"

    # In the steps of some runs.
    IDLE_STEP = "a step with no batch"
    MODEL_CALL = "a call of the model"
    BLOCK_CALL = "a call of a block"
    SPLIT_LOSS = "a cross-entropy of split logits"
    SPLIT_ARGMAX = "an argmax of split logits"
    SPLIT_ACTIVATION = "a use of a split activation"
    STEP_END = "the end of a step"
    LOSS_WEIGHTING = "the weighting of a loss"
    GRADIENT_HOOKS_END = "the end of the gradient hooks"
    WINDOW_END = "the end of an accumulation window"
    PADDING = "the check of skipped padding"
    UNSCALING = "the unscaling of gradients"
    BATCH_END = "the end of a training batch"
    CHOICE_TO_VALIDATE = "the choice to validate"
    THROUGHPUT = "a report of throughput"

    # Around loops.
    EVALUATION_START = "the start of an evaluation loop"
    EVALUATION_LOGS = "the start of an evaluation"
    LOADER_END = "the end of a loader"
    EPOCH_END = "the end of an epoch"
    EVALUATION_END = "the end of an evaluation loop"
    TRAINING_END = "the end of training"
    FIT_END = "the end of a fit"
    RUN_END = "the end of a run"

    # Where the user's code asks for something.
    READ = "a use of a sharded tensor's values"
    WRITE = "a write to a sharded tensor"
    NORM = "a norm of a sharded tensor"
    COMPARISON_END = "the end of a comparison of sharded tensors"
    GRADIENT_NORM = "a gradient norm"
    NEW_MODEL = "the set-up of a model"
    NEW_OPTIMIZER = "a new optimizer"
    NEW_PARAMETERS = "new parameters"
    RESIZED_PARAMETERS = "resized parameters"
    USERS_BARRIER = "a barrier"
    BROADCAST = "a broadcast"
    DECISION = "a decision of all ranks"
    SAVE = "a save"
    LOAD = "a load"
