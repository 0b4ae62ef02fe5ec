"""Where the entries of a plan come from: the user, the model's declaration, names, kinds."""

import difflib
import re
from collections.abc import Collection, Iterable, Mapping

from torch import nn

from lightning_sharded.parallel.tensor.experts import library_experts, why_not_experts
from lightning_sharded.parallel.tensor.linears.layers import base_of, is_linear, widths_of
from lightning_sharded.parallel.tensor.plan import (
    Entry,
    PlanError,
    Source,
    Style,
    join,
    without_numbers,
)
from lightning_sharded.parallel.tensor.planning.dataflow import dataflow_entries

# Each is (layers that widen, the layer that narrows again). The first that fits a module wins.
USUAL_NAMES = (
    (("q_proj", "k_proj", "v_proj"), "o_proj"),
    (("q_proj", "k_proj", "v_proj"), "out_proj"),
    (("wq", "wk", "wv"), "wo"),
    (("gate_proj", "up_proj"), "down_proj"),
    (("up_proj",), "down_proj"),
    (("w1", "w3"), "w2"),
    (("w1", "w2"), "w3"),
    (("w1",), "w2"),
)
# Hugging Face's style for a layer of latent attention that stays whole. A guard does the rest.
LATENT_PROJECTION = "mla_kv_a_proj"
LEAST_VOCABULARY_SHARE = 0.05
_LORA_PART = re.compile(r"\.(base_layer|lora_[AB]\.\w+)$")
STYLES = {style.value: style for style in Style}


def parse_user_plan(tp_plan: object) -> dict[str, Style]:
    """Return `tp_plan` as styles by pattern. It checks all that needs no model."""
    if tp_plan == "auto":
        return {}
    if not isinstance(tp_plan, Mapping):
        raise PlanError(
            f'tp_plan={tp_plan!r} is not a plan. Use "auto", or a dict such as '
            '{"net.layers.*.mlp.up": "colwise", "net.layers.*.mlp.down": "rowwise"}.'
        )
    parsed = {}
    for pattern, name in tp_plan.items():
        spelled = name.strip().lower() if isinstance(name, str) else repr(name)
        if spelled not in STYLES:
            raise PlanError(
                f'tp_plan gives "{pattern}" the unknown style {name!r}.'
                f"{_suggest(spelled, STYLES)} The styles are: {', '.join(STYLES)}."
            )
        parsed[str(pattern).strip()] = STYLES[spelled]
    return parsed


def user_entries(model: nn.Module, user_plan: Mapping[str, Style]) -> dict[str, Entry]:
    """Return the entry of each module that the user's patterns match.

    Later keys override earlier ones. "replicate" covers all that lies under its module.
    """
    paths = [path for path, _ in model.named_modules() if path]
    entries = {}
    for pattern, style in user_plan.items():
        matched = matching_or_error(pattern, paths, "tp_plan key")
        for path in matched:
            covered = [path]
            if style is Style.REPLICATE:
                covered = [name for name, _ in model.get_submodule(path).named_modules(prefix=path)]
            entries.update(dict.fromkeys(covered, Entry(style, Source.USER)))
    return entries


def matching_or_error(pattern: str, paths: list[str], subject: str) -> list[str]:
    """Return the paths that match, or raise a PlanError that calls the pattern `subject`."""
    if matched := matching(pattern, paths):
        return matched
    raise PlanError(
        f'The {subject} "{pattern}" matches no module.'
        f"{_suggest(pattern, set(map(without_numbers, paths)))} Use names as the LightningModule's "
        "named_modules() gives them, with * for any one part."
    )


def all_entries(
    model: nn.Module, given: Mapping[str, Entry]
) -> tuple[dict[str, Entry], dict[str, str]]:
    """Return the entries of all sources, and why the other linear layers have none.

    Each source fills what those before it left open.
    """
    entries: dict[str, Entry] = {}
    _collect(model, "", entries)
    for path in library_experts(model):
        entries[path] = Entry(Style.EXPERTS, Source.KIND)
    listed = [path for path, entry in given.items() if _lists_experts(model, path, entry)]
    entries |= {path: entry for path, entry in given.items() if path not in listed}
    for path, module in model.named_modules():
        if isinstance(module, nn.MultiheadAttention):
            entries.setdefault(path, Entry(Style.HEADWISE, Source.KIND))
    paired = {p for p, e in entries.items() if isinstance(e.style, Style) and e.style.needs_partner}
    tables, heads = vocabulary_layers(model, paired)
    tied = {table.weight for table in tables.values()}
    # Another layer may be as wide as the vocabulary by chance, so data flow goes first for those.
    sure = {path for path, head in heads.items() if base_of(head).weight in tied}
    found, reasons = dataflow_entries(model, {*entries, *sure})
    entries |= found
    for path in listed:
        entries |= _entries_of_listed_experts(path, entries, given)
    for path, module in model.named_modules():
        if "expert" in path.rpartition(".")[2] and why_not_experts(module) is None:
            reasons[path] = 'if these are stacked experts, give them the style "experts" in tp_plan'
    for paths, style in ((tables, Style.EMBEDDING_ROWWISE), (heads, Style.COLWISE_GATHER_OUTPUT)):
        for path in paths:
            entries.setdefault(path, Entry(style, Source.KIND))
    return entries, reasons


def _lists_experts(model: nn.Module, path: str, entry: Entry) -> bool:
    is_list = isinstance(model.get_submodule(path), nn.ModuleList | nn.ModuleDict)
    return is_list and entry.style is Style.EXPERTS


def _entries_of_listed_experts(
    path: str, entries: Mapping[str, Entry], given: Mapping[str, Entry]
) -> dict[str, Entry]:
    """An expert that is a module of its own is split by width, as any other block is."""
    inside = {name: entry for name, entry in entries.items() if name.startswith(f"{path}.")}
    if not inside:
        raise PlanError(
            f'tp_plan gives {path} the style "experts", but no pair of linear layers was found in '
            f'them. Name their layers, as in "{path}.*.up": "colwise" and "{path}.*.down": '
            '"rowwise".'
        )
    return {name: Entry(e.style, Source.USER) for name, e in inside.items() if name not in given}


def vocabulary_layers(
    model: nn.Module, paired: Collection[str] = ()
) -> tuple[dict[str, nn.Embedding], dict[str, nn.Module]]:
    """Return the token embeddings, and the layers that give logits for them."""
    modules = dict(model.named_modules())
    linears = {
        path: module
        for path, module in modules.items()
        if is_linear(module) and path not in paired and not _LORA_PART.search(path)
    }
    widening = {widths_of(layer) for layer in linears.values()}
    least = LEAST_VOCABULARY_SHARE * sum(parameter.numel() for parameter in model.parameters())
    tables = {
        path: table
        for path, table in modules.items()
        if isinstance(table, nn.Embedding)
        and table.num_embeddings != table.embedding_dim
        and (table.weight.shape[::-1] in widening or table.weight.numel() >= least)
    }
    shapes = {(table.embedding_dim, table.num_embeddings) for table in tables.values()}
    return tables, {path: layer for path, layer in linears.items() if widths_of(layer) in shapes}


def _collect(module: nn.Module, path: str, entries: dict[str, Entry]) -> None:
    declared = _declared_entries(module, path)
    if declared:
        entries.update(declared)
        return
    entries.update(_entries_by_name(module, path))
    for name, child in module.named_children():
        _collect(child, join(path, name), entries)


def _declared_entries(module: nn.Module, path: str) -> dict[str, Entry]:
    # Asked of the class, because wrappers pass unknown attributes on to the model inside them.
    declared = module.tp_plan if hasattr(type(module), "tp_plan") else None
    if not isinstance(declared, Mapping):
        return {}
    names = [name for name, _ in module.named_modules()]
    return {
        join(path, name): Entry(STYLES.get(style, str(style)), Source.DECLARED)
        for pattern, style in declared.items()
        for name in matching(pattern, names)
        if style != LATENT_PROJECTION
    }


def _entries_by_name(module: nn.Module, path: str) -> dict[str, Entry]:
    linears = {name: m for name, m in module.named_children() if is_linear(m)}
    styles: dict[str, Style] = {}
    for widening, narrowing in USUAL_NAMES:
        if not {*widening, narrowing} <= linears.keys() - styles.keys():
            continue
        if widths_of(linears[widening[0]])[1] == widths_of(linears[narrowing])[0] and (
            len({widths_of(linears[name])[0] for name in widening}) == 1 or len(widening) == 3
        ):
            styles |= dict.fromkeys(widening, Style.COLWISE) | {narrowing: Style.ROWWISE}
    return {join(path, name): Entry(style, Source.NAMES) for name, style in styles.items()}


def matching(pattern: str, paths: Iterable[str]) -> list[str]:
    """Return the paths that match a pattern, in which * is any one part."""
    expression = re.compile(re.escape(pattern).replace(r"\*", "[^.]*"))
    return [path for path in paths if path and expression.fullmatch(path)]


def _suggest(word: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(word, sorted(known), n=1, cutoff=0.3)
    return f' Did you mean "{nearest[0]}"?' if nearest else ""
