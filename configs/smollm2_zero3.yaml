# smollm2.yaml on DeepSpeed ZeRO-3. The one line that differs is the engine.
seed_everything: 0
trainer:
  accelerator: cpu
  devices: 4
  strategy:
    class_path: lightning_sharded.Sharded2DStrategy
    init_args:
      data_parallel_size: auto
      tensor_parallel_size: auto
      engine: zero3
  max_steps: 40
  val_check_interval: 20
  check_val_every_n_epoch: null
  limit_val_batches: 4
  gradient_clip_val: 1.0
  log_every_n_steps: 1
  callbacks:
    - class_path: lightning.pytorch.callbacks.TQDMProgressBar
    - class_path: lightning_sharded.demos.callbacks.TokenReport
    - class_path: lightning_sharded.demos.callbacks.LastStepCheckpoint
model:
  class_path: lightning_sharded.demos.pretrained.PretrainedLM
  init_args:
    name: HuggingFaceTB/SmolLM2-135M
data:
  class_path: lightning_sharded.demos.text.TextData
  init_args:
    path: null # a UTF-8 text file; null is Python's language reference
    tokenizer: model # the model's own
    tokens: 64
    global_batch_size: 4
