"""What the simulated device needs beyond the CPU's kernels: autocast, and CUDA's own operators."""

from functools import partial

import torch
from torch.optim.sgd import sgd
from torch.utils._pytree import tree_map_only

# Autocast, for the operators of CUDA's lists that the tests' models use.
LOWERED = "linear matmul mm bmm addmm baddbmm einsum conv1d conv2d scaled_dot_product_attention"
WIDENED = "layer_norm group_norm softmax.int log_softmax.int cross_entropy_loss mse_loss rsqrt exp"
_libraries = [torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")]
_AUTOCAST = torch._C.DispatchKey.AutocastPrivateUse1


def _autocast(name, dtype, *args, **kwargs):
    def cast(tensor):
        is_eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(dtype or torch.get_autocast_dtype("sim")) if is_eligible else tensor

    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_AUTOCAST)):
        args, kwargs = tree_map_only(torch.Tensor, cast, (args, kwargs))
        return getattr(torch.ops.aten, name.partition(".")[0])(*args, **kwargs)


def register():
    _libraries[0].fallback(torch.library.fallthrough_kernel, _AUTOCAST.name)
    for names, dtype in ((LOWERED, None), (WIDENED, torch.float32)):
        for name in names.split():
            _libraries[1].impl(name, partial(_autocast, name, dtype), _AUTOCAST.name)
    for kernel in (
        *(_fused_sgd_, batch_norm_stats, batch_norm_gather_stats_with_counts, batch_norm_elemt),
        *(batch_norm_backward_reduce, batch_norm_backward_elemt),
    ):
        _libraries[1].impl(kernel.__name__, kernel, "PrivateUse1")


def use_flash_attention():
    """As on a GPU, attention then keeps no matrix of tokens by tokens. It takes no dropout."""

    def attend(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
        flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        given = {"attn_mask": attn_mask, "scale": options.get("scale")}
        return flash(query, key, value, dropout_p, is_causal, **given)[0]

    _libraries[1].impl("scaled_dot_product_attention", attend, "AutogradPrivateUse1")


def _fused_sgd_(
    parameters, grads, buffers, *, is_first_step, grad_scale=None, found_inf=None, **options
):
    """The CPU's kernel is wrong in half precision, and CUDA's is not."""
    assert grad_scale is None and found_inf is None, "The simulation lacks these."
    if is_first_step:
        for buffer in buffers:
            buffer.zero_()
        options["dampening"] = 0
    sgd(parameters, grads, buffers or [None] * len(grads), foreach=False, **options)


# What SyncBatchNorm calls. Channels are along dimension 1.


def _by_channel(x):
    return x.transpose(0, 1).flatten(1)


def _spread(per_channel, like):
    return per_channel.view(-1, *[1] * (like.ndim - 2))


def batch_norm_stats(x, eps):
    variance, mean = torch.var_mean(_by_channel(x), 1, correction=0)
    return mean, (variance + eps).rsqrt()


def batch_norm_gather_stats_with_counts(
    x, means, inverse_stds, running_mean, running_var, momentum, eps, counts
):
    total = counts.sum()
    shares = counts[:, None] / total
    mean = (shares * means).sum(0)
    variance = (shares * (inverse_stds**-2 - eps + (means - mean) ** 2)).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


def batch_norm_elemt(x, weight, bias, mean, inverse_std, eps):
    return (x - _spread(mean, x)) * _spread(inverse_std * weight, x) + _spread(bias, x)


def batch_norm_backward_reduce(grad, x, mean, inverse_std, weight, *_):
    total, with_input = _by_channel(grad).sum(1), _by_channel(grad * (x - _spread(mean, x))).sum(1)
    return total, with_input, with_input * inverse_std, total.clone()


def batch_norm_backward_elemt(grad, x, mean, inverse_std, weight, total, with_input, counts):
    count = counts.sum()
    along_input = (x - _spread(mean, x)) * _spread(inverse_std**2 * with_input / count, x)
    return (grad - _spread(total / count, x) - along_input) * _spread(inverse_std * weight, x)
