# Direct preference optimization.
seed_everything: 0
trainer:
  accelerator: cpu
  devices: 4
  strategy:
    class_path: lightning_sharded.Sharded2DStrategy
    init_args:
      data_parallel_size: auto
      tensor_parallel_size: auto
  max_steps: 6
  val_check_interval: 6
  check_val_every_n_epoch: null # So the interval counts batches across epochs.
  gradient_clip_val: 1.0
  log_every_n_steps: 1
  callbacks:
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args:
        dirpath: dpo-checkpoints
        filename: last
        every_n_train_steps: 6
        enable_version_counter: false
model:
  class_path: dpo.DPO
  init_args:
    name: HuggingFaceTB/SmolLM2-135M-Instruct # or a folder
    schedule: cosine
    warmup: 0.05
data:
  class_path: dpo.Preferences
  init_args:
    path: preferences.jsonl
    global_batch_size: 4
    validation: 4 # samples to hold out, or a share such as 0.05, or a file
