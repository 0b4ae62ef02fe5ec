# lightning.pytorch==2.6.6
seed_everything: 0
trainer:
  accelerator: cpu
  strategy:
    class_path: lightning_sharded.Sharded2DStrategy
    init_args:
      tensor_parallel_size: auto
      data_parallel_size: auto
      replicate_size: 1
      engine: fsdp2
      tp_plan: auto
      sequence_parallel: false
      activation_checkpointing: false
      compile: false
      cpu_offload: false
      split_logits: false
      resident_bytes: auto
      deepspeed_config: null
      timeout: 0:30:00
      process_group_backend: null
      start_method: popen
      accelerator: null
      parallel_devices: null
      cluster_environment: null
      checkpoint_io: null
      precision_plugin: null
  devices: '1'
  num_nodes: 1
  precision: null
  logger: null
  callbacks:
  - class_path: lightning.pytorch.callbacks.TQDMProgressBar
    init_args:
      refresh_rate: 1
      process_position: 0
      leave: false
  - class_path: lightning_sharded.demos.callbacks.TokenReport
  - class_path: lightning_sharded.demos.callbacks.LastStepCheckpoint
    init_args:
      dirpath: null
  fast_dev_run: false
  max_epochs: null
  min_epochs: null
  max_steps: 2
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: 50
  check_val_every_n_epoch: null
  num_sanity_val_steps: null
  log_every_n_steps: 1
  enable_checkpointing: null
  enable_progress_bar: null
  enable_model_summary: null
  accumulate_grad_batches: 1
  gradient_clip_val: 1.0
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins:
    class_path: lightning_sharded.ShardedCheckpointIO
    init_args:
      async_save: false
      single_file: false
      weights_only: true
      storage_options: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: null
  enable_autolog_hparams: true
  model_registry: null
model:
  class_path: lightning_sharded.demos.llama.SmallLlama
  init_args:
    vocabulary: 256
    width: 16
    layers: 1
    heads: 2
    learning_rate: 0.003
    warmup_steps: 50
data:
  class_path: lightning_sharded.demos.text.TextData
  init_args:
    path: null
    tokenizer: null
    tokens: 16
    global_batch_size: 12
optimizer: null
lr_scheduler: null
ckpt_path: null
weights_only: null
