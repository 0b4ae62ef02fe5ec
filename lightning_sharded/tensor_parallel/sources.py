"""Where the entries of a plan come from: the user, the model's own declaration, usual names."""

import difflib
import re
from collections.abc import Iterable, Mapping

from torch import nn

from lightning_sharded.tensor_parallel.plan import Entry, PlanError, Source, Style, join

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
STYLES = {style.value: style for style in Style}


def parse_user_plan(tp_plan: object) -> dict[str, Style]:
    """Check all that can be checked without the model."""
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
    """Later keys override earlier ones. "replicate" covers all that lies under its module."""
    paths = [path for path, _ in model.named_modules() if path]
    entries = {}
    for pattern, style in user_plan.items():
        matched = _matching(pattern, paths)
        if not matched:
            patterns = {re.sub(r"(?<![^.])\d+(?![^.])", "*", path) for path in paths}
            raise PlanError(
                f'The tp_plan key "{pattern}" matches no module.{_suggest(pattern, patterns)} '
                "Keys are names as the LightningModule's named_modules() gives them, with * for "
                "any one part."
            )
        for path in matched:
            covered = [path]
            if style is Style.REPLICATE:
                covered = [name for name, _ in model.get_submodule(path).named_modules(prefix=path)]
            entries.update(dict.fromkeys(covered, Entry(style, Source.USER)))
    return entries


def automatic_entries(model: nn.Module) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    _collect(model, "", entries)
    return entries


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
        for name in _matching(pattern, names)
    }


def _entries_by_name(module: nn.Module, path: str) -> dict[str, Entry]:
    linears = {name: m for name, m in module.named_children() if isinstance(m, nn.Linear)}
    styles: dict[str, Style] = {}
    for widening, narrowing in USUAL_NAMES:
        if not {*widening, narrowing} <= linears.keys() - styles.keys():
            continue
        if linears[widening[0]].out_features == linears[narrowing].in_features and (
            len({linears[name].in_features for name in widening}) == 1 or len(widening) == 3
        ):
            styles |= dict.fromkeys(widening, Style.COLWISE) | {narrowing: Style.ROWWISE}
    return {join(path, name): Entry(style, Source.NAMES) for name, style in styles.items()}


def _matching(pattern: str, paths: Iterable[str]) -> list[str]:
    expression = re.compile(re.escape(pattern).replace(r"\*", "[^.]*"))
    return [path for path in paths if path and expression.fullmatch(path)]


def _suggest(word: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(word, sorted(known), n=1, cutoff=0.3)
    return f' Did you mean "{nearest[0]}"?' if nearest else ""
