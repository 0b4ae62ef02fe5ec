"""The troubleshooting pages quote every error and warning, and quote nothing else.

A quote is a code span in the first column of a table. In it and in a message, "…" stands for an
f-string's field, so a quote matches a message if it is a substring of it.
"""

import ast
import functools
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = ("errors.md", "checkpoint-errors.md", "warnings.md")

# Calls whose first argument the user gets to read, besides any class that is raised.
REPORTS = re.compile(
    r"\w*(Error|Exception|Warning)|(.*\.)?(warn|warning|add_note)|warn_on_first_rank"
    r"|rank_zero_warn|sys\.exit|(parser|log|logger)\.error"
)
# Functions, as file.function, that word a message or a reason which is reported elsewhere.
BUILDERS = {
    *("settings.obstacle_to_compiling", "compiling._left_eager", "model.require_shardable"),
    *("blocks.obstacle", "blocks._only", "blocks._why_unfit", "blocks._unpaired"),
    *("blocks._unknown_style", "resolve._why_tied", "resolve.find_adaptation"),
    *(
        "layers.why_not_plain",
        "layers.why_no_weight",
        "float8.why_not_length",
        "experts.why_not_experts",
    ),
    *("check._compare", "check._idle_layer", "check._difference", "check._drift"),
    *("late_check._check", "bare_region._has_changed", "watchdog._diagnosis", "observe.__exit__"),
    *("optimizer_keys._misfit", "optimizer_keys._wrong_shape", "hugging_face._choose_model"),
    *("out_of_memory._note", "names.describe_class", "report.describe_loading"),
    "command._outcome",
}
# The starts of messages that no rule above finds: constants, notices and advice.
OTHERS = (
    "sharded2d: these keys of deepspeed_config",
    "A sharded layer gathers its weights",
    "To see which layouts and options fit",
    "The ranks work on different weights",
    "Some choices cannot be traced",
    "Nothing fits with",
    "The folder has no tokenizer",
)
# Arguments, as "file: code", that have no words of their own, since they pass other text on.
PASSED_ON = {
    *("optimizer_keys: problem", "settings: obstacle", "model: f'{name} {problem}.'"),
    *("access: DIVIDED_BY_RANK", "out_of_memory: self._note()"),
    *("checkpoints: f'error: {error}'", "plan: f'error: {error}'", "command: str(error)"),
    *("agreement: f'{type(error).__name__}: {error}'", "trace: _in_one_line(error)"),
    "estimator: '\\n'.join((f'{name}: {error}' for name, error in errors.items()))",
    *("commit: cause.errno", "command: 1", "messages: message", "working: name"),
    *("proxies: '__tensor_flatten__'", "loaders: name"),
}


def texts_in(node):
    """Yield each string under the node, except docstrings."""
    if isinstance(node, ast.JoinedStr):
        yield "".join(p.value if isinstance(p, ast.Constant) else "…" for p in node.values)
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        for child in ast.iter_child_nodes(node):
            yield from texts_in(child)


def sentences_in(node):
    return [text for text in texts_in(node) if len(re.findall(r"[A-Za-z]\w+", text)) > 1]


def reported_argument(node):
    """Return the expression that an error or a warning shows, if the node makes one."""
    if isinstance(node, ast.Raise) and isinstance(node.exc, ast.Call):
        call, reports = node.exc, ast.unparse(node.exc.func)[0].isupper()
    elif isinstance(node, ast.Call):
        name = getattr(node.func, "id", None) or getattr(node.func, "attr", "")
        owner = getattr(getattr(node.func, "value", None), "id", None)
        call, reports = node, REPORTS.fullmatch(f"{owner}.{name}" if owner else name)
    else:
        return None
    arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
    return arguments[0] if reports and arguments else None


@functools.cache
def scan_source():
    """Return each message with its file, and the reported arguments that have no words."""
    messages, wordless = {}, set()
    for file in sorted((ROOT / "lightning_sharded").rglob("*.py")):
        path = file.relative_to(ROOT).as_posix()
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            found = []
            if isinstance(node, ast.FunctionDef) and f"{file.stem}.{node.name}" in BUILDERS:
                found = [text for text in sentences_in(node) if text.count(" ") > 2]
            elif isinstance(node, ast.JoinedStr | ast.Constant):
                found = [text for text in texts_in(node) if text.startswith(OTHERS)]
            elif (argument := reported_argument(node)) is not None:
                if not (found := sentences_in(argument)):
                    wordless.add(f"{file.stem}: {ast.unparse(argument)}")
            messages |= dict.fromkeys(found, path)
    return messages, wordless


def quotes():
    found = []
    for page in PAGES:
        text = (ROOT / "docs/troubleshooting" / page).read_text(encoding="utf-8")
        for cell in re.findall(r"^\|([^|]*)\|", text, re.MULTILINE):
            found += re.findall(r"`([^`]+)`", cell)
    return found


def test_each_message_has_an_entry():
    messages, _ = scan_source()
    quoted = quotes()
    missing = [
        f"{path}: {message}"
        for message, path in messages.items()
        if not any(quote in message for quote in quoted)
    ]
    assert not missing, "Add a row to docs/troubleshooting for:\n" + "\n".join(missing)


def test_each_quote_is_from_a_message():
    messages, _ = scan_source()
    stale = [quote for quote in quotes() if not any(quote in message for message in messages)]
    assert not stale, "No message has these quotes. Update them, or BUILDERS:\n" + "\n".join(stale)


def test_no_message_hides_in_a_variable():
    _, wordless = scan_source()
    unknown = sorted(wordless - PASSED_ON)
    assert not unknown, f"List their text in BUILDERS or OTHERS, and these in PASSED_ON: {unknown}"
