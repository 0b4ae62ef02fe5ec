# Group relative policy optimization.
seed_everything: 0
trainer:
  accelerator: cpu
  devices: 4
  strategy:
    class_path: lightning_sharded.Sharded2DStrategy
    init_args:
      data_parallel_size: auto
      tensor_parallel_size: auto
      global_batch_size: 12 # in each optimizer step, on any number of ranks
  max_steps: 2
  val_check_interval: 2
  check_val_every_n_epoch: null # So the interval counts steps across epochs.
  gradient_clip_val: 1.0
  log_every_n_steps: 1
  callbacks:
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args:
        dirpath: grpo-checkpoints
        filename: last
        every_n_train_steps: 2
        enable_version_counter: false
model:
  class_path: grpo.GRPO
  init_args:
    name: HuggingFaceTB/SmolLM2-135M-Instruct # or a folder
    group_size: 4
    schedule: cosine
    warmup: 0.05
data:
  class_path: grpo.Prompts
  init_args:
    path: chats.jsonl
    batch_size: 1 # on each rank. Raise it to what fits, for speed.
    validation: 4 # samples to hold out, or a share such as 0.05, or a file
