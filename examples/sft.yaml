# Supervised tuning with LoRA. For all weights: --model.lora_rank=0 --model.learning_rate=2e-5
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
      skip_padding: true
      checkpoint_io:
        class_path: lightning_sharded.ShardedCheckpointIO
        init_args:
          save_frozen: false # With LoRA, a save leaves out the pretrained weights.
  max_steps: 8
  val_check_interval: 4
  check_val_every_n_epoch: null # So the interval counts steps across epochs.
  gradient_clip_val: 1.0
  log_every_n_steps: 1
  callbacks:
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args:
        dirpath: sft-checkpoints
        filename: last
        every_n_train_steps: 4
        enable_version_counter: false
model:
  class_path: sft.ChatModel
  init_args:
    name: HuggingFaceTB/SmolLM2-135M-Instruct # or a folder
    lora_rank: 8
    four_bit: false # true is QLoRA
    schedule: cosine
    warmup: 0.05
data:
  class_path: chats.Chats
  init_args:
    path: chats.jsonl
    batch_size: 1 # on each rank. Raise it to what fits, for speed.
    validation: 4 # samples to hold out, or a share such as 0.05, or a file
