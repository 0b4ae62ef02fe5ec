"""What users do with weights, gradients, hooks and blocks.

An idiom takes the model and a seeded generator, once the model is built. It asks the model to
run functions at some of its `PLACES`, and passes what it finds to `model.see`.
"""

import copy
import io

import safetensors.torch as safetensors
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
)
from torch.nn.utils import clip_grad_norm_, parameters_to_vector, vector_to_parameters

from tests.models import WIDTH
from tests.programs import blocks
from tests.tensors.test_ranks_own_values import ACCUMULATORS, FusedHead

IDIOMS = {}
BETWEEN_STEPS = ("on_train_batch_start", "before_forward", "on_train_batch_end")
WITH_GRADIENTS = ("on_after_backward", "on_before_optimizer_step")
ANYWHERE = (*BETWEEN_STEPS, *WITH_GRADIENTS, "after_forward", "in_validation", "after_fit")


def idiom(function):
    IDIOMS[function.__name__] = function
    return function


def variants(make, table):
    """One idiom for each entry, which `make(model, draw, entry)` sets up."""
    for name, entry in table.items():
        IDIOMS[f"{make.__name__}: {name}"] = lambda model, draw, e=entry: make(model, draw, e)


def pick_name(model, draw, ndim=(2,)):
    return draw.choice([name for name, p in model.net.named_parameters() if p.ndim in ndim])


def pick(model, draw, ndim=(2,)):
    """A function that gives one of the parameters, whichever object that is by then."""
    name = pick_name(model, draw, ndim)
    return lambda: model.net.get_parameter(name)


def pick_module(model, draw, kind=nn.Linear):
    return draw.choice([m for m in model.net.modules() if isinstance(m, kind)])


def through_a_file(tensor):
    file = io.BytesIO()
    torch.save(tensor, file)
    return torch.load(io.BytesIO(file.getvalue()))


def through_data(tensor):
    plain = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    plain.data = tensor.data.clone()
    return plain.sum(0)


def many_writes(tensor):
    own = tensor.detach().clone()
    for step in range(20):
        own[step % len(own)] += 1
        own.mul_(0.9)
    return own


READS = {
    "column norms": lambda w: w.norm(dim=0),
    "norm": lambda w: w.norm(),
    "largest": lambda w: w.norm(float("inf")),
    "statistics": lambda w: torch.stack([w.mean(), w.std(), w.abs().max()]),
    "numpy": lambda w: torch.tensor(w.detach().cpu().numpy().copy()),
    "list": lambda w: torch.tensor(w.tolist()),
    "rows": lambda w: torch.stack([row.sum() for row in w]),
    "transposed slice": lambda w: w.T[1:, ::2],
    "rescaled copy": lambda w: w.detach().clone().sub_(w.min()).mul_(2).half(),
    "sorted copy": lambda w: w.detach().clone().cumsum_(0),
    "singular values": torch.linalg.svdvals,
    "file": through_a_file,
    "safetensors": lambda w: safetensors.load(safetensors.save({"w": w.detach().cpu()}))["w"],
    "copy with many writes": many_writes,
    "deep copy": lambda w: copy.deepcopy(w.detach()),
    "data of a plain tensor": through_data,
    "text": lambda w: torch.tensor(len(f"{w[0, 0]:.2f} {w.detach()}")),
}


def read(model, draw, function):
    """Of a weight or its gradient, on all ranks or on the first alone."""
    weight, place, is_alone = pick(model, draw), draw.choice(ANYWHERE), draw.random() < 0.5
    of_gradient = draw.random() < 0.4

    def look():
        tensor = weight().grad if of_gradient and weight().grad is not None else weight()
        if model.global_rank == 0 or not is_alone:
            model.see(function(tensor), everywhere=not is_alone)

    model.at(place, look)


variants(read, READS)


def assign_row(w):
    w[1] = w[0] * 0.5


def assign_masked(w):
    w[w.abs() < 0.02] = 0


def add_to_data(w):
    with torch.enable_grad():
        w.data += w.data.flip(0) * 0.1


def assign_data(w):
    w.data = F.normalize(w.data, dim=1) * 0.5


def write_with_numpy(w):
    if w.is_cpu:
        w.detach().numpy()[-1] *= 0.5


WRITES = {
    "column norms": lambda w: w.div_(w.norm(dim=0) + 1),
    "clamp": lambda w: w.data.clamp_(-0.15, 0.15),
    "row": assign_row,
    "mask": assign_masked,
    "data, with grad mode on": add_to_data,
    "new data": assign_data,
    "new storage": lambda w: w.set_(w.flip(0) * 0.9),
    "out": lambda w: torch.mul(w, w.mean(0).cos(), out=w),
    "diagonal": lambda w: w.diagonal().mul_(0.5),
    "chunk of a flat view": lambda w: w.view(-1).chunk(3)[1].neg_(),
    "transposed copy": lambda w: w.T.copy_(w.T.roll(1, 0)),
    "triangle": lambda w: w.tril_(3),
    "renorm": lambda w: w.renorm_(2, 0, 0.4),
    "foreach": lambda w: torch._foreach_mul_([w], [w.cos()]),
    "initializer": lambda w: nn.init.constant_(w[:2], 0.1),
    "numpy": write_with_numpy,
}


def write(model, draw, function):
    weight, of_gradient = pick(model, draw), draw.random() < 0.5

    @torch.no_grad()
    def change():
        if (tensor := weight().grad if of_gradient else weight()) is not None:
            function(tensor)

    model.at(draw.choice(WITH_GRADIENTS if of_gradient else BETWEEN_STEPS), change)


variants(write, WRITES)


class Product(torch.autograd.Function):
    """In the manner of a fused head and loss."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.t()

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight, grad.flatten(0, -2).t() @ x.flatten(0, -2)


def activations(model, width):
    steps = torch.arange(width, device=model.device)
    return torch.sin(model.batch[..., None].to(model.temperature.dtype) * steps)


PENALTIES = {
    "columns": lambda m, w: w.norm(dim=0).sum(),
    "norm": lambda m, w: w.norm(),
    "orthogonality": lambda m, w: (w @ w.T).triu(1).square().sum(),
    "slices": lambda m, w: w[1:, :3].cos().sum() + w.view(-1)[::5].sum(),
    "linear": lambda m, w: F.linear(activations(m, w.shape[1]), w).square().mean(),
    "function": lambda m, w: Product.apply(activations(m, w.shape[1]), w).square().mean(),
    "lookup": lambda m, w: F.embedding(m.batch % len(w), w).square().mean(),
    "input of a block": lambda m, w: m.net.layers[0].mlp(w.reshape(-1, WIDTH)[None]).mean(),
    "copy": lambda m, w: (w.clone().mul_(w.detach().T.sum()) * w.float()).mean(),
}


def penalty(model, draw, function):
    weight = pick(model, draw)
    model.at(draw.choice(["before_forward", "after_forward"]), lambda: function(model, weight()))


variants(penalty, PENALTIES)


def accumulator(model, draw, accumulate):
    """A head whose weight's gradient is added up from this rank's rows."""
    weight = pick(model, draw)

    def loss():
        rows = activations(model, weight().shape[1]).flatten(0, 1)
        return FusedHead.apply(rows, weight(), model.batch.flatten() % len(weight()), accumulate)

    model.at(draw.choice(["before_forward", "after_forward"]), loss)


variants(accumulator, {name: each for name, each in ACCUMULATORS.items() if "number" not in name})


@idiom
def lasting_accumulator(model, draw):
    weight, kept = pick(model, draw), []

    def add():
        kept[:] = kept or [torch.zeros_like(weight())]
        rows = activations(model, weight().shape[1]).mean(1)
        kept[0] += rows.mean(0)
        with torch.no_grad():
            weight().add_(kept[0], alpha=0.01)
        kept[0].zero_()

    model.at(draw.choice(["before_forward", "on_train_batch_end"]), add)


@idiom
def parameter_as_input(model, draw):
    model.net.queries = nn.Parameter(torch.randn(1, 3, WIDTH))
    block = draw.choice([model.net.layers[0].mlp, model.net.layers[-1].attn, model.net.layers[0]])
    model.at("after_forward", lambda: block(model.net.queries).square().mean())


@idiom
def functional_call(model, draw):
    layer = draw.choice(model.net.layers)

    def with_other_weights():
        scaled = {name: 0.5 * p for name, p in layer.named_parameters()}
        return torch.func.functional_call(layer, scaled, (activations(model, WIDTH),)).mean()

    model.at("after_forward", with_other_weights)


@idiom
def kept_view(model, draw):
    weight, kept = pick(model, draw), []
    model.at("on_fit_start", lambda: kept.append(weight().data[1:3].T))
    model.at(draw.choice(ANYWHERE), lambda: model.see(kept[0]))
    model.at(draw.choice(BETWEEN_STEPS), lambda: model.see(kept[0].mul_(0.9)))


@idiom
def plain_alias(model, draw):
    weight, alias = pick(model, draw), torch.zeros(1)
    model.at("on_fit_start", lambda: setattr(alias, "data", weight().data))

    def write_after_a_copy():
        before = weight().detach().clone()
        model.see(alias[0].mul_(0.9) + alias.sum(0))
        model.see(before)

    model.at("on_train_batch_end", write_after_a_copy)


@idiom
def alias_stored_by_a_hook(model, draw):
    kept, layer = [], pick_module(model, draw, nn.Linear | nn.LayerNorm)
    layer.register_forward_hook(lambda module, *_: kept.append(module.weight.detach()))
    model.at("on_train_batch_end", lambda: kept and model.see(kept[0]))


@idiom
def aliases_stored_by_a_layer(model, draw):
    kept = []

    class Storing(nn.Linear):
        def forward(self, x):
            kept[:] = self.weight, self.weight.detach()
            self.transposed = self.weight.data.T
            return super().forward(x)

    layer = Storing(WIDTH, WIDTH)
    model.net.layers[0].drop = layer
    model.at("after_forward", lambda: (kept[0] * kept[1]).sum() + layer.transposed[0].sum())
    model.at("on_train_batch_end", lambda: model.see(kept[0] + kept[1] + layer.transposed))


@idiom
def views_kept_outside_their_layer(model, draw):
    kept = []

    class Storing(nn.Linear):
        def forward(self, x):
            kept[:] = self.weight[:, :3].T, self.weight.detach().view(-1)[::2]
            return super().forward(x) + x[..., :3] @ kept[0]

    model.net.layers[-1].drop = Storing(WIDTH, WIDTH)
    model.at("after_forward", lambda: kept[0].square().sum() * kept[1].mean())
    model.at("on_train_batch_end", lambda: model.see(kept[1].mul_(0.9)))


def quantized_for_the_call(layer, x):
    real = layer.weight.data
    layer.weight.data = (real * 8).tanh() / 8
    output = F.linear(x, layer.weight)
    layer.weight.data = real
    return output


def with_a_norm_limit(layer, x):
    # Not 0.5, to which a step hook scales rows: rounding would decide whether they are too long.
    layer.weight.data = torch.renorm(layer.weight.data, 2, 0, 0.45)
    return F.linear(x, layer.weight)


def with_state_on_the_weight(layer, x):
    layer.weight.calls = getattr(layer.weight, "calls", 0) + 1
    grad = layer.weight.grad
    weight = layer.weight if grad is None else layer.weight + 0.1 * grad
    return F.linear(x, weight * layer.factors[layer.weight])


def own_layer(model, draw, forward):
    layer = type("Own", (nn.Linear,), {"forward": forward})(WIDTH, WIDTH, bias=False)
    model.net.layers[0].attn_norm = nn.Sequential(model.net.layers[0].attn_norm, layer)
    model.at("on_fit_start", lambda: setattr(layer, "factors", {layer.weight: 0.7}))
    model.at("on_train_batch_end", lambda: model.see(torch.tensor(hasattr(layer.weight, "calls"))))


variants(
    own_layer,
    {f.__name__: f for f in (quantized_for_the_call, with_a_norm_limit, with_state_on_the_weight)},
)


@idiom
def noise_that_is_taken_back_before_backward(model, draw):
    weight, kept = pick(model, draw), []

    def add_noise():
        kept[:] = [weight().data]
        weight().data = weight().data + 0.1 * weight().data.roll(1, 0)

    model.at("before_forward", add_noise)
    model.at("after_forward", lambda: setattr(weight(), "data", kept[0]))


@idiom
def under_a_transform(model, draw):
    layer, way = draw.choice(model.net.layers), draw.choice(["vmap", "grad", "forward mode"])

    def run():
        x = activations(model, WIDTH)
        if way == "vmap":
            return torch.vmap(layer.mlp)(x).square().mean()
        if way == "grad":
            return torch.func.grad(lambda x: layer.mlp(x).sum())(x).square().mean()
        with forward_ad.dual_level():
            dual = layer.mlp(forward_ad.make_dual(x, x.cos()))
            return forward_ad.unpack_dual(dual).tangent.square().mean()

    model.at("after_forward", run)


@idiom
def weight_written_inside_its_block(model, draw):
    layer = model.net.layers[draw.randrange(len(model.net.layers))]
    last = [module for module in layer.mlp.modules() if isinstance(module, nn.Linear)][-1]

    def clamp(*_):
        last.weight.data.clamp_(-0.1, 0.1)

    layer.mlp_norm.register_forward_hook(clamp)


@idiom
def snapshots(model, draw):
    """How far a weight and its gradient have moved since the last step."""
    weight, is_alone, before = pick(model, draw), draw.random() < 0.5, []

    def compare():
        if (model.global_rank == 0 or not is_alone) and weight().grad is not None:
            now = [weight().detach().clone(), weight().grad]
            for new, old in zip(now, before, strict=False):
                model.see((new - old).norm(), everywhere=not is_alone)
            before[:] = now

    model.at("on_before_optimizer_step", compare)


@idiom
def moving_average(model, draw):
    """It is swapped in for validation, by one of the usual ways."""
    averages, way = {}, draw.choice(["data", "copy", "state"])

    @torch.no_grad()
    def update():
        for name, p in model.net.named_parameters():
            averages.setdefault(name, p.detach().clone()).lerp_(p, 0.3)

    def swap():
        for name, p in model.net.named_parameters():
            if name in averages and way == "data":
                p.data, averages[name] = averages[name], p.data
            elif name in averages:
                own = p.detach().clone()
                if way == "copy":
                    p.data.copy_(averages[name])
                else:
                    model.net.load_state_dict({name: averages[name]}, strict=False)
                averages[name] = own

    model.at("on_train_batch_end", update)
    model.at("on_validation_start", swap)
    model.at("on_validation_end", swap)


@idiom
def swapped_data(model, draw):
    def swap():
        a, b = (model.net.layers[i].attn_norm.weight for i in (0, -1))
        a.data, b.data = b.data, a.data
        a, b = (next(model.net.layers[i].mlp.parameters()) for i in (0, -1))
        a.data, b.data = b.data, a.data

    model.at(draw.choice(BETWEEN_STEPS), swap)


@idiom
def flat_vector(model, draw):
    def shrink():
        parameters = list(model.net.layers[0].parameters())
        vector = parameters_to_vector(parameters).detach()
        vector_to_parameters(vector, parameters)
        vector.mul_(0.95)  # The parameters are views of it now.

    model.at(draw.choice(BETWEEN_STEPS), shrink)


@idiom
def other_dtype_and_back(model, draw):
    layer = draw.choice(model.net.layers)

    def convert():
        dtype = model.temperature.dtype
        with torch.no_grad():
            model.see(layer.half().attn_norm.weight)
        layer.to(dtype)

    model.at("on_train_batch_start", convert, step=1)


@idiom
def distinct_by_address(model, draw):
    def count():
        by_address = {p.data_ptr(): p for p in model.state_dict().values()}
        model.see(torch.tensor(len(by_address)))

    model.at(draw.choice(ANYWHERE), count)


@idiom
def identities_from_init(model, draw):
    matrices = {p for p in model.parameters() if p.ndim > 1}
    model.matrix_ids = {id(p) for p in matrices}

    def count():
        found = [[p in matrices, id(p) in model.matrix_ids] for p in model.parameters()]
        model.see(torch.tensor(found))

    model.at("on_fit_start", count)


@idiom
def full_state_dict(model, draw):
    def round_trip():
        options = StateDictOptions(full_state_dict=True)
        state = {k: v.clone() for k, v in get_model_state_dict(model.net, options=options).items()}
        model.see(torch.cat([value.flatten() for value in state.values()]))
        model.net.load_state_dict({name: value * 0.9 for name, value in state.items()})

    model.at("on_train_batch_end", round_trip, step=1)


@idiom
def replaced_parameter(model, draw):
    layer, way = pick_module(model, draw), draw.choice(["clone", "plain", "view"])

    def replace():
        old = layer.weight
        new = {"clone": old.data.clone(), "plain": old.data * 0.9, "view": old.data[:]}[way]
        layer.weight = nn.Parameter(new.clone() if way == "view" else new)
        model.train_too(layer.weight)

    model.at(draw.choice(BETWEEN_STEPS), replace, step=1)
    model.can_resume = False


@idiom
def replaced_layer(model, draw):
    block = draw.choice(model.net.layers).mlp
    name, old = draw.choice([(n, m) for n, m in block.named_children() if type(m) is nn.Linear])
    new = nn.Sequential(nn.Linear(old.in_features, old.out_features), nn.Softmax(-1))

    def replace():
        setattr(block, name, new.to(model.device, model.temperature.dtype))
        model.train_too(*new.parameters())

    model.at("on_train_batch_start", replace, step=2)
    model.can_resume = False


@idiom
def frozen_inside_a_step(model, draw):
    part, thaws = draw.choice([model.net, *model.net.layers]), draw.random() < 0.7

    def reference():
        part.requires_grad_(False)
        with torch.no_grad():
            model(model.batch)
        part.requires_grad_(thaws)

    model.at("after_forward", reference)
    model.at("before_forward", lambda: part.requires_grad_(True))


@idiom
def clipping_by_hand(model, draw):
    order = draw.choice([2, 1, float("inf")])
    model.at(
        "on_before_optimizer_step",
        lambda: model.see(clip_grad_norm_(model.parameters(), 0.5, order)),
    )


@idiom
def assigned_gradient(model, draw):
    weight = pick(model, draw)

    def project():
        if (grad := weight().grad) is not None:
            weight().grad = grad - grad.mean(0)

    model.at(draw.choice(WITH_GRADIENTS), project)


def mask_rows(grad):
    grad = grad.clone()
    grad[:3] = 0
    return grad


GRADIENT_HOOKS = {
    "rows": mask_rows,
    "clamp": lambda grad: grad.clamp(-0.003, 0.003),
    "normalize": lambda grad: 0.1 * grad / (grad.norm() + 0.01),
    "nothing": lambda grad: None,
}


def seen_after_the_batch(model, everywhere=True):
    """As `model.see`, for hooks, since those of different parameters may run in another order."""
    found = []

    def flush():
        while found:
            model.see(found.pop(0), everywhere)

    model.at("on_train_batch_end", flush)
    return lambda tensor: found.append(torch.tensor(tensor.tolist(), dtype=torch.float64))


def gradient_hook(model, draw, function):
    weight, handles, see = pick(model, draw, (1, 2)), [], seen_after_the_batch(model)

    def hook(grad):
        if weight().requires_grad:  # or the gradient is dropped, and only torch calls the hook
            see(grad)
        return function(grad)

    def register():
        handles.append(weight().register_hook(hook) if weight().requires_grad else None)

    if draw.random() < 0.5:
        register()
    else:
        model.at("on_fit_start", register)
    model.at("on_train_batch_start", lambda: handles[0] and handles[0].remove(), step=3)


variants(gradient_hook, GRADIENT_HOOKS)


@idiom
def accumulation_hook(model, draw):
    weight, see = pick(model, draw, (1, 2)), seen_after_the_batch(model)

    def hook(parameter):
        see(parameter.grad)
        parameter.grad.mul_(0.5)

    if draw.random() < 0.5:
        weight().register_post_accumulate_grad_hook(hook)
    else:
        model.at("on_fit_start", lambda: weight().register_post_accumulate_grad_hook(hook))


@idiom
def hooks_of_a_logger(model, draw):
    """On the first rank alone."""
    weight, layer = pick(model, draw), pick_module(model, draw)

    def log(grad):
        if weight().requires_grad:  # as in `gradient_hook`
            model.see(grad, everywhere=False)

    def register():
        if model.global_rank == 0:
            weight().register_hook(log)
            layer.register_forward_hook(lambda *call: model.see_width(call[2], everywhere=False))

    model.at("on_fit_start", register)


@idiom
def forward_hook(model, draw):
    def hook(module, inputs, output):
        model.see_width(inputs[0])
        return output - 0.5 * output.mean(-1, keepdim=True)

    layer = pick_module(model, draw)
    if draw.random() < 0.5:
        layer.register_forward_hook(hook)
    else:
        model.at("on_train_batch_start", lambda: layer.register_forward_hook(hook), step=1)


@idiom
def backward_hook(model, draw):
    def hook(module, grad_inputs, grad_outputs):
        model.see_width(grad_outputs[0])
        return tuple(grad if grad is None else grad.roll(1, -1) for grad in grad_inputs)

    pick_module(model, draw).register_full_backward_hook(hook)


@idiom
def global_hook(model, draw):
    def hook(module, inputs, output):
        if isinstance(output, torch.Tensor):
            model.see_width(output)

    handle = nn.modules.module.register_module_forward_hook(hook)
    model.at("on_train_batch_end", handle.remove, step=1)
    model.at("after_fit", handle.remove)


def branch(model, draw, mode):
    """It is there from the start in one layer, or comes on in all of them at a later step."""
    kind = draw.choice([blocks.FeedForward, blocks.Attention])
    found = [module for module in model.modules() if isinstance(module, kind)]

    def switch(only_in=None):
        for block in found:
            block.modes += ((mode, only_in),)

    if draw.random() < 0.5:
        switch(only_in=1)
    else:
        model.at("on_train_batch_start", switch, step=draw.choice([1, 2]))


variants(branch, {mode: mode for mode in blocks.MODES})


@idiom
def attention_weights(model, draw):
    found = [module for module in model.modules() if isinstance(module, blocks.Attention)]

    def entropy():
        for attention in found[-1:]:
            _, weights = attention(activations(model, WIDTH), need_weights=True)
            return weights.mean(1).square().mean() + weights[:, 0].mean()

    model.at("after_forward", entropy)
