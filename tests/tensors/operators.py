"""Runs the samples of torch's operator database on sharded tensors, and on plain ones."""

import warnings
from collections import Counter
from itertools import islice, product

import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from lightning_sharded.parallel.tensor.activations.rules.all import register_all_rules
from lightning_sharded.parallel.tensor.activations.split_tensor import (
    REGISTERED_RULES,
    make_split,
)
from lightning_sharded.parallel.tensor.collectives import ScatterToTensorParallel
from lightning_sharded.tensors.activation import made_whole
from lightning_sharded.tensors.cuts import Cut

# These return memory that nothing has written.
UNDEFINED = ("empty", "new_empty", "resize_", "resize_as_")
# These reach past their input, into the rest of a storage that only the sample has.
BEYOND_THE_TENSOR = ("as_strided.partial_views",)
CHANGES_SHAPE = "would change the shape of a sharded tensor in place"


def samples(per_operator, part, parts, is_wanted=None):
    """Those of the operators' samples whose input could be a parameter, the largest first."""
    from torch.testing._internal.common_methods_invocations import op_db

    for op in filter(is_wanted, op_db[part::parts]):
        is_defined = not op.name.startswith(UNDEFINED) and op.full_name not in BEYOND_THE_TENSOR
        if is_defined and torch.float32 in op.supported_dtypes("cpu"):
            torch.manual_seed(0)
            usable = filter(is_usable, islice(op.sample_inputs("cpu", torch.float32), 60))
            ordered = sorted(usable, key=lambda sample: abs(first_of(sample).ndim - 2))
            yield from ((op, sample) for sample in ordered[:per_operator])


def first_of(sample):
    return sample.input[0] if isinstance(sample.input, list | tuple) else sample.input


def is_usable(sample):
    tensor = first_of(sample) if not isinstance(sample.input, list | tuple) or sample.input else 0
    is_dense = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided
    return is_dense and tensor.dtype == torch.float32 and tensor.numel() > 0


class PlaceholderModule(nn.Module):
    """A layer with a weight of any shape. Its matrix makes it worth sharding."""

    def __init__(self, shape):
        super().__init__()
        self.weight, self.matrix = nn.Parameter(torch.zeros(shape)), nn.Parameter(torch.ones(2, 2))

    def forward(self):
        pass


class Weights(LightningModule):
    """One parameter of each shape. `action` runs in a training step."""

    def __init__(self, shapes):
        super().__init__()
        self.automatic_optimization, self.shapes = False, list(shapes)
        self.layers, self.plan = nn.ModuleList(), {}
        for index, shape in enumerate(self.shapes):
            is_matrix = len(shape) == 2 and min(shape) > 1
            self.layers.append(
                nn.Linear(*shape[::-1], bias=False) if is_matrix else PlaceholderModule(shape)
            )
            if is_matrix:
                style = "colwise_gather_output" if index % 2 else "rowwise_split_input"
                self.plan[f"layers.{index}"] = style

    def weight_for(self, tensor):
        return self.layers[self.shapes.index(tensor.shape)].weight

    def training_step(self, batch, batch_idx):
        self.action()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def call(function, tensor, sample, **options):
    args, kwargs = tree_map_only(torch.Tensor, torch.clone, (sample.args, sample.kwargs))
    first = tensor if first_of(sample) is sample.input else [tensor, *sample.input[1:]]
    torch.manual_seed(0)
    return function(first, *args, **kwargs, **options)


def plain(value):
    def copy(tensor):
        whole = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        return whole.detach().clone()

    return tree_map_only(torch.Tensor, copy, value)


def forward_and_backward(op, weight, sample):
    result = call(op.op, weight, sample)
    found = plain(result)
    outputs = [x for x in tree_leaves(result) if getattr(x, "requires_grad", False)]
    if op.supports_autograd and outputs:
        total = sum(x.to_dense().abs().cos().sum() for x in outputs)
        total.backward()
    return found, plain(weight.grad), plain(weight)


def on_the_gradient(op, weight, sample):
    weight.grad = weight.detach().clone()
    return plain(call(op.op, weight.grad, sample)), plain(weight.grad)


@torch.no_grad()
def in_place(op, weight, sample):
    call(op.inplace_variant, weight, sample)
    return plain(weight)


def in_place_on_the_gradient(op, weight, sample):
    weight.grad = weight.detach().clone()
    call(op.inplace_variant, weight.grad, sample)
    return plain(weight.grad)


@torch.no_grad()
def write_to_the_result(op, weight, sample):
    """It must reach the weight just where the result is a view."""
    for result in tree_leaves(call(op.op, weight, sample)):
        if isinstance(result, torch.Tensor) and result.layout == torch.strided:
            result.add_(1)
    return plain(weight)


@torch.no_grad()
def as_out(op, weight, sample):
    given = weight.detach().clone()
    if not op.supports_out or call(op.op, plain(given), sample).shape != weight.shape:
        raise ValueError("The result has another shape.")
    call(op.op, given, sample, out=weight)
    return plain(weight)


WAYS = (
    *(forward_and_backward, on_the_gradient, in_place, in_place_on_the_gradient),
    *(write_to_the_result, as_out),
)


def compare(model, cases):
    """Returns the count of each outcome, and the calls whose results differ."""
    counts, wrong = Counter(), []
    warnings.simplefilter("ignore")
    for op, sample in cases:
        values, weight = first_of(sample).detach(), model.weight_for(first_of(sample))
        for way in WAYS:
            try:
                expected = way(op, nn.Parameter(values.clone().contiguous()), sample)
            except Exception:  # torch itself does not do this.
                continue
            weight.grad = None
            weight.data.copy_(values)
            try:
                found = way(op, weight, sample)
                torch.testing.assert_close(found, expected, equal_nan=True)
                counts["equal"] += 1
            except Exception as error:
                if CHANGES_SHAPE in str(error):
                    counts["refused"] += 1
                else:
                    wrong.append(f"{op.full_name}, {way.__name__}: {error!r:.300}")
    return counts, wrong


def compare_on_split_activations(peers, per_operator):
    """For each operator that has a rule, with its input split along each dimension in turn."""

    def run(op, variant, sample, dim):
        def activation(tensor):
            leaves.append(tensor.detach().clone().requires_grad_(op.supports_autograd))
            if (
                dim is None
                or len(leaves) > split_inputs
                or tensor.ndim < -dim
                or tensor.shape[dim] < 2
            ):
                return leaves[-1].clone()
            cut = Cut(dim, (tensor.shape[dim],))
            return make_split(ScatterToTensorParallel.apply(leaves[-1], cut, peers), cut, peers)

        leaves = []
        given = (sample.input, sample.args, sample.kwargs)
        first, args, kwargs = tree_map_only(is_float, activation, given)
        torch.manual_seed(0)
        before = peers.lazy_gathers
        result = variant(first, *args, **kwargs)
        stayed_split = peers.lazy_gathers == before
        result = made_whole(result)
        outputs = [x for x in tree_leaves(result) if getattr(x, "requires_grad", False)]
        if outputs:
            sum(x.abs().add(1).log().sum() for x in outputs).backward()
        grads = [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves]
        return (plain(result), grads), stayed_split

    local, wrong = Counter(), []
    warnings.simplefilter("ignore")
    register_all_rules()
    for op, sample in samples(
        per_operator, 0, 1, lambda op: op.name.split(".")[-1] in REGISTERED_RULES
    ):
        sample.kwargs.pop("dropout_p", None)  # In attention, each rank draws masks of its own.
        variants = filter(None, (op.op, op.method_variant, op.inplace_variant))
        for variant, split_inputs in product(variants, (1, 9)):  # noqa: B007  (`run` reads it)
            try:
                expected, _ = run(op, variant, sample, None)
            except Exception:  # torch itself does not do this.
                continue
            for dim in range(-first_of(sample).ndim, 0):
                try:
                    found, stayed_split = run(op, variant, sample, dim)
                    torch.testing.assert_close(
                        found, expected, equal_nan=True, atol=1e-4, rtol=1e-4
                    )
                    local[op.name] += stayed_split
                except Exception as error:
                    wrong.append(
                        f"{op.full_name}, dim {dim}, {sample.summary():.200}: {error!r:.200}"
                    )
    return +local, wrong


def is_float(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()
