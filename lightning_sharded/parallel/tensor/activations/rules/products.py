"""Attention and matrix products, where the split dimension is one of heads or of tokens."""

from typing import Any

from torch import Tensor

from lightning_sharded.comm.upstream import is_traced
from lightning_sharded.parallel.tensor.activations.rules.common import (
    Arguments,
    Options,
    argument,
    fits,
    is_even,
    like,
    moved,
    own_share,
    shared,
)
from lightning_sharded.parallel.tensor.activations.rules.elementwise import elementwise
from lightning_sharded.parallel.tensor.activations.split_tensor import SplitTensor
from lightning_sharded.parallel.tensor.collectives import AllToAll
from lightning_sharded.tensors.cuts import Cut
from lightning_sharded.tensors.lazy import materialized
from lightning_sharded.tensors.rules import Rules

RULES = Rules()
HEADS, TOKENS = -3, -2


@RULES.add("matmul __matmul__ __rmatmul__ bmm baddbmm")
def _batched_product(func: Any, args: Arguments, kwargs: Options) -> Tensor | None:
    if func.__name__ in ("matmul", "__matmul__") and len(args) == 2 and args[1].ndim == 2:
        return _row_by_row(func, args, kwargs)
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    splits_matrices = any(isinstance(t, SplitTensor) and t.cut.dim > HEADS for t in tensors)
    has_vector = any(tensor.ndim < 2 for tensor in tensors[-2:])
    return None if splits_matrices or has_vector else elementwise(func, args, kwargs)


@RULES.add("linear")
def _row_by_row(func: Any, args: Arguments, kwargs: Options) -> Tensor | None:
    """A product with a whole matrix, which treats each row alone."""
    rows, others = args[0], (*args[1:], *kwargs.values())
    if not isinstance(rows, SplitTensor) or rows.cut.dim == -1 or len(args) < 2:
        return None
    if args[1].ndim != 2 or any(isinstance(value, SplitTensor) for value in others):
        return None
    if any(isinstance(value, Tensor) and value.ndim > 1 for value in others[1:]):
        return None

    def whole(value: Any) -> Any:
        return shared(materialized(value), rows.peers) if isinstance(value, Tensor) else value

    options = {key: whole(value) for key, value in kwargs.items()}
    return like(rows, func(rows.part, *map(whole, args[1:]), **options))


@RULES.add("scaled_dot_product_attention")
def _attention(func: Any, args: Arguments, kwargs: Options) -> Tensor | None:
    if len(args) < 3 or not isinstance(query := args[0], SplitTensor):
        return None
    if query.cut.dim > HEADS:
        return _attention_of_split_tokens(func, args, kwargs) if query.cut.dim == TOKENS else None
    cut, peers = query.cut, query.peers
    draws = argument(args, kwargs, 4, "dropout_p", 0) > 0
    if not all(fits(value, cut) for value in (*args[3:], *kwargs.values())):
        return None
    if draws and is_traced(query.part):  # Compiled code would draw the same masks on each rank.
        return None
    is_grouped = bool(kwargs.get("enable_gqa")) and cut.dim == HEADS
    if not all(fits(x, cut) or (is_grouped and _has_groups_for(x, query)) for x in args[1:3]):
        return None
    keys_and_values = [
        own_share(x, cut, peers) if fits(x, cut) else _own_groups(x, query) for x in args[1:3]
    ]
    others = [own_share(value, cut, peers) for value in args[3:]]
    options = {key: own_share(value, cut, peers) for key, value in kwargs.items()}
    if draws:
        peers.randomness.separate(query.device)
    try:
        return like(query, func(query.part, *keys_and_values, *others, **options))
    finally:
        peers.randomness.share()


def _attention_of_split_tokens(func: Any, args: Arguments, kwargs: Options) -> Tensor | None:
    """Trade the tokens for heads, and back. It serves a block whose layers have not done so."""
    query, peers = args[0], args[0].peers
    if query.ndim < 4 or query.shape[HEADS] % peers.size:
        return None

    def by_head(value: Any) -> Any:
        if not isinstance(value, SplitTensor) or value.cut.dim == HEADS:
            return value
        if value.ndim < 3 or value.shape[HEADS] % peers.size:
            return value.materialize()
        heads = Cut(HEADS, (value.shape[HEADS],))
        return like(value, AllToAll.apply(value.part, value.cut, heads, peers), heads)

    options = {key: by_head(value) for key, value in kwargs.items()}
    result = _attention(func, tuple(map(by_head, args)), options)
    if not isinstance(result, SplitTensor):
        return None
    return like(query, AllToAll.apply(result.part, result.cut, query.cut, peers))


def _has_groups_for(shared_heads: Tensor, query: SplitTensor) -> bool:
    """Whether a rank's query heads use whole groups of these keys or values, or part of one."""
    heads, peers = shared_heads.shape[HEADS], query.peers
    if len(query.cut.sections) > 1 or not is_even(query.cut, peers) or query.shape[HEADS] % heads:
        return False
    if isinstance(shared_heads, SplitTensor):
        return shared_heads.cut == Cut(HEADS, (heads,)) and heads % peers.size == 0
    return heads % peers.size == 0 or peers.size % heads == 0


def _own_groups(shared_heads: Tensor, query: SplitTensor) -> Tensor:
    heads, peers = shared_heads.shape[HEADS], query.peers
    if heads % peers.size == 0:
        own: Tensor = own_share(shared_heads, Cut(HEADS, (heads,)), peers)
        return own
    return shared(materialized(shared_heads), peers).narrow(
        HEADS, peers.rank * heads // peers.size, 1
    )


@RULES.add("einsum")
def _einsum(func: Any, args: Arguments, kwargs: Options) -> Tensor | None:
    equation, *operands = args
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = list(operands[0])
    if not isinstance(equation, str) or "->" not in equation:
        return None
    inputs, output = equation.replace(" ", "").replace("...", ".").split("->")
    terms = inputs.split(",")
    if len(terms) != len(operands):
        return None
    model, term = next(
        (x, t) for x, t in zip(operands, terms, strict=True) if isinstance(x, SplitTensor)
    )
    if "." in term[model.cut.dim :] or len(term) < -model.cut.dim:
        return None
    letter, peers = term[model.cut.dim], model.peers
    if letter not in output or any(_is_ambiguous(letter, each) for each in (*terms, output)):
        return None
    cuts = [moved(model.cut, t.index(letter) - len(t)) if letter in t else None for t in terms]
    pairs = list(zip(operands, cuts, strict=True))
    if not all(fits(x, cut) if cut else not isinstance(x, SplitTensor) for x, cut in pairs):
        return None
    parts = [
        own_share(x, cut, peers) if cut else shared(materialized(x), peers) for x, cut in pairs
    ]
    return like(model, func(equation, *parts), moved(model.cut, output.index(letter) - len(output)))


def _is_ambiguous(letter: str, term: str) -> bool:
    """Whether the letter's place cannot be counted from the end of the term."""
    return term.count(letter) > 1 or (letter in term and "." in term[term.index(letter) :])
