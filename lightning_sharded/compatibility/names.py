"""The private names that the `upstream.py` files use, by library and by the object that has them.

A name counts if the object has it, or if the code of the object's module mentions it.
`tests/compatibility` holds this list to those files.
"""

_FSDP = "torch.distributed.fsdp._fully_shard"
_TORCH = {
    "torch": "_foreach_norm _foreach_mul_",
    "torch._C": (
        "DisableTorchFunction "
        "DisableTorchFunctionSubclass DispatchKeySet TensorBase _are_functorch_transforms_active "
        "DispatchKey "
        "_current_graph_task_id _dispatch_get_all_op_names _is_alias_of _is_fwd_grad_enabled "
        "_is_torch_function_enabled _parse_dispatch_key _set_conj _set_neg "
        "_set_throw_on_mutable_data_ptr _storage_Use_Count"
    ),
    "torch:_C": (
        "DisableTorchFunction _len_torch_dispatch_stack _pop_torch_dispatch_stack "
        "_push_on_torch_dispatch_stack"
    ),
    "torch.autograd.graph": "_input_metadata",
    "torch._C:_autograd": "_top_saved_tensors_default_hooks",
    "torch._C:TensorBase": (
        "_backward_hooks _base _grad _make_wrapper_subclass _post_accumulate_grad_hooks _version"
    ),
    "torch._dynamo": "lookup_backend",
    "torch._dynamo.exc": "BackendCompilerFailed Unsupported UserError inner_exception",
    "torch._dynamo.eval_frame": "_dynamic _torchdynamo_orig_backend callback dynamo_ctx",
    "torch._functorch.pyfunctorch": "temporarily_clear_interpreter_stack",
    "torch._ops": "_schema",
    "torch._subclasses.fake_tensor": "FakeTensor",
    "torch._subclasses.functional_tensor": "FunctionalTensor",
    "torch:UntypedStorage": "_cdata",
    "torch:ops._c10d_functional": (
        "all_gather_into_tensor all_reduce all_to_all_single reduce_scatter_tensor wait_tensor"
    ),
    "torch:ops.aten": "_fused_adam _fused_adamw _fused_sgd _has_compatible_shallow_copy_type",
    "torch.amp:GradScaler": "_unscale_grads_",
    "torch.amp.grad_scaler": "_per_optimizer_states",
    "torch.autograd:Variable": "_execution_engine",
    "torch.autograd.forward_ad": "_current_level",
    "torch.autograd.profiler": "_is_profiler_enabled",
    "torch.distributed:ProcessGroup": (
        "_get_sequence_number_for_group _register_backend _set_default_backend"
    ),
    "torch.distributed.distributed_c10d": "_get_default_store _world",
    "torch.library": "_destroy",
    "torch.distributed.checkpoint.metadata": "_MEM_FORMAT_ENCODING",
    "torch.distributed.tensor._api": "_local_tensor _spec",
    "torch.distributed.tensor._dtensor_spec": (
        "DTensorSpec TensorMeta shallow_copy_with_tensor_meta"
    ),
    "torch.distributed.tensor.placement_types": (
        "_StridedShard _local_shard_size_and_offset _to_replicate_tensor"
    ),
    f"{_FSDP}._fsdp_api": "AllGather ReduceScatter",
    f"{_FSDP}._fsdp_param": (
        "all_gather_outputs free_unsharded_param init_all_gather_outputs init_unsharded_param "
        "orig_dtype padded_sharded_param_size param_dtype unsharded_param"
    ),
    f"{_FSDP}._fsdp_param_group": "fsdp_params post_backward",
    f"{_FSDP}._fsdp_state": (
        "_fsdp_param_group _lazy_init _root_post_backward_final_callback _state_ctx"
    ),
    f"{_FSDP}._fully_shard": "_get_fsdp_state",
    "torch.nn.modules.module": (
        "_backward_hooks _backward_pre_hooks _compiled_call_impl _forward_hooks _forward_pre_hooks "
        "_global_backward_hooks _global_backward_pre_hooks _global_forward_hooks "
        "_global_forward_pre_hooks _load_from_state_dict _load_state_dict_pre_hooks _metadata "
        "_buffers _modules _non_persistent_buffers_set _parameters "
        "_forward_hooks_with_kwargs _forward_pre_hooks_with_kwargs"
    ),
    "torch.nn.modules.batchnorm": "_BatchNorm",
    "torch.optim._muon": "_adjust_lr _zeropower_via_newtonschulz",
    "torch.optim.optimizer": "_optimizer_step_post_hooks",
    "torch.overrides": "_get_current_function_mode_stack _pop_mode _push_mode",
    "torch.utils._device": "DeviceContext old_device",
    "torch.utils._python_dispatch": "TorchDispatchMode",
    "torch.utils._pytree": "tree_leaves tree_map tree_map_only",
    "torch.utils.data.dataloader": "_iterator",
}

_CONNECTORS = "lightning.pytorch.trainer.connectors"
_LIGHTNING = {
    "lightning.fabric.strategies.ddp": "_backward_sync_control _configure_launcher _start_method",
    "lightning.fabric.strategies.strategy": "_BackwardSyncControl _checkpoint_io",
    "lightning.fabric.utilities.imports": "_IS_INTERACTIVE",
    "lightning.pytorch.callbacks.batch_size_finder": (
        "_TunerExitException _active_loop _batch_arg_name _early_exit _init_val _margin "
        "_max_trials _max_val _steps_per_trial"
    ),
    "lightning.pytorch.loops.progress": "_BaseProgress",
    "lightning.pytorch.loops.prediction_loop": "_module_mode",
    "lightning.pytorch.tuner.batch_size_scaling": "_dataset_length",
    f"{_CONNECTORS}.accelerator_connector": "_AcceleratorConnector _lazy_init_strategy",
    "lightning.pytorch.callbacks.throughput_monitor": "_plugin_to_compute_dtype _throughputs",
    "lightning.pytorch.callbacks.weight_averaging": (
        "_average_model _copy_average_to_current _swap_models"
    ),
    "lightning.pytorch.core.module": "_compiler_ctx _device_mesh _metric_attributes",
    "lightning.pytorch.core.optimizer": "_init_optimizers_and_lr_schedulers",
    "lightning.pytorch.loggers.mlflow": "_log_model",
    "lightning.pytorch.loggers.wandb": "_log_model",
    "lightning.pytorch.loops.evaluation_loop": "_is_sequential _results _store_dataloader_outputs",
    "lightning.pytorch.loops.fit_loop": (
        "_combined_loader _data_fetcher _load_combined_loader_states"
    ),
    "lightning.pytorch.loops.training_epoch_loop": (
        "_batches_that_stepped _broadcast_sigterm_tensor _on_before_fetch _should_check_val_fx "
        "_should_accumulate _val_check_time_interval"
    ),
    "lightning.pytorch.overrides.distributed": "_batch_sampler",
    "lightning.pytorch.strategies.ddp": "_configure_launcher _layer_sync _start_method",
    "lightning.pytorch.strategies.launchers.multiprocessing": (
        "_WorkerOutput _collect_rank_zero_results _recover_results_in_main_process"
    ),
    "lightning.pytorch.strategies.strategy": "_checkpoint_io",
    "lightning.pytorch.trainer.trainer": (
        "_accelerator_connector _checkpoint_connector _logger_connector _signal_connector"
    ),
    "lightning.pytorch.utilities.combined_loader": "_iterator _mode",
    f"{_CONNECTORS}.checkpoint_connector": (
        "_CheckpointConnector__max_ckpt_version_in_folder _parse_ckpt_path hpc_save_path "
        "_loaded_checkpoint"
    ),
    f"{_CONNECTORS}.logger_connector.logger_connector": (
        "_callback_metrics epoch_end_reached on_batch_end on_batch_start on_epoch_end"
    ),
    f"{_CONNECTORS}.logger_connector.result": (
        "_ResultCollection _ResultMetric _Sync _computed _extract_batch_size _forked_name "
        "_forward_cache _sync"
    ),
    f"{_CONNECTORS}.signal_connector": "_original_handlers received_sigterm",
    "torchmetrics.metric": "_update_count",
}

_DEEPSPEED = {
    "deepspeed.accelerator.real_accelerator": "ds_accelerator",
    "deepspeed.comm.comm": "cdb",
    "deepspeed.comm.torch": "__compatible_ops__ all_gather_into_tensor reduce_scatter_tensor",
    "deepspeed.runtime.comm.coalesced_collectives": "reduce_scatter_coalesced",
    "deepspeed.runtime.torch_autocast": "PARAM_COMM_DTYPE_ATTR_NAME",
    "deepspeed.runtime.zero.partition_parameters": "Init _init_external_params ds_tensor",
    "deepspeed.runtime.zero.partitioned_param_coordinator": (
        "InflightParamRegistry _PartitionedParameterCoordinator__all_gather_params "
        "_PartitionedParameterCoordinator__max_ongoing_fetch_events ds_id ds_recompute_parameters "
        "fetch_sub_module release_sub_module"
    ),
}


def in_pytorch_lightning(module: str) -> str:
    """Return the name that a module of `lightning` has in the separate packages."""
    for package, separate in (("pytorch", "pytorch_lightning"), ("fabric", "lightning_fabric")):
        if module.startswith(f"lightning.{package}"):
            return separate + module.removeprefix(f"lightning.{package}")
    return module


PRIVATE_NAMES = {
    "torch": _TORCH,
    "lightning": _LIGHTNING,
    "pytorch_lightning": {in_pytorch_lightning(path): names for path, names in _LIGHTNING.items()},
    "deepspeed": _DEEPSPEED,
}
NEWEST_TESTED = {
    "torch": "2.16",
    "lightning": "2.6",
    "pytorch_lightning": "2.6",
    "deepspeed": "0.20",
}
