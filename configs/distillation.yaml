# A small student learns from a frozen pretrained teacher, and generates in validation.
seed_everything: 0
trainer:
  accelerator: cpu
  devices: 4
  strategy:
    class_path: lightning_sharded.Sharded2DStrategy
    init_args:
      data_parallel_size: auto
      tensor_parallel_size: auto
  max_steps: 30
  val_check_interval: 10
  check_val_every_n_epoch: null
  limit_val_batches: 4
  gradient_clip_val: 1.0
  log_every_n_steps: 1
  callbacks:
    - class_path: lightning.pytorch.callbacks.TQDMProgressBar
    - class_path: lightning_sharded.demos.callbacks.TokenReport
    - class_path: lightning_sharded.demos.callbacks.LastStepCheckpoint
model:
  class_path: lightning_sharded.demos.distillation.Distillation
  init_args:
    name: HuggingFaceTB/SmolLM2-135M
data:
  class_path: lightning_sharded.demos.text.TextData
  init_args:
    path: null # a UTF-8 text file; null is Python's language reference
    tokenizer: model # the teacher's own
    tokens: 64
    global_batch_size: 4
