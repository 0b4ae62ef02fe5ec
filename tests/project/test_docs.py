"""The docs' code runs as printed, their YAML parses, and their links lead somewhere.

A `python` or `sh` block runs if a `text` block follows it, and must print that text. A block with a
title is first saved under that name. The blocks of a page run in order, in one folder.
"""

import contextlib
import io
import logging
import os
import re
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from lightning_utilities.core import rank_zero

from lightning_sharded.comm.ending import wait_for_readers
from tests.harness import ROOT, SECONDS, command, launch

PAGES = [
    *sorted(ROOT.glob("*.md")),
    ROOT / "examples/README.md",
    *sorted(ROOT.glob("docs/**/*.md")),
]
BLOCK = re.compile(
    r'^```(python|sh)(?: title="(.*?)")?\n(.*?)^```\n(?:\n```text\n(.*?)^```)?',
    re.MULTILINE | re.DOTALL,
)
DECIMAL = re.compile(r"(\d+\.\d+)")


def pages_with_code():
    for page in PAGES:
        blocks = BLOCK.findall(page.read_text())
        if any(language == "python" or output for language, _, _, output in blocks):
            is_long = page.stem == "tutorial" or page.parent.name == "how-to"
            yield pytest.param(blocks, id=page.stem, marks=[pytest.mark.extended] * is_long)


def run_python(code):
    """Ranks are forked, as a launcher would start them, so that none pays for the imports."""
    named = re.search(r"(?:devices|nproc-per-node)=(\d+)", code)
    ranks = int(named[1]) if named else 2 if "LOCAL_WORLD_SIZE" in code else 1
    starts_its_ranks = "sharded2d_notebook" in code
    Path("block.py").write_text(code)

    def scenario(_):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        sys.argv = ["block.py"]
        if starts_its_ranks:
            for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
                del os.environ[name]
        logging.disable(logging.NOTSET)
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            rank_zero.log.addHandler(logging.StreamHandler(printed))
            rank_zero.log.setLevel(logging.INFO)
            runpy.run_path("block.py", run_name="__main__")
        wait_for_readers()  # A script does this at exit, and a forked rank runs no such handlers.
        return printed.getvalue()

    return launch("1x1" if starts_its_ranks else f"{ranks}x1", scenario)[0]


def run_shell(code):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-ec", code],
        env=os.environ | {"PATH": path, "PYTHONUNBUFFERED": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=SECONDS,
    )
    killed = (-signal.SIGKILL, 128 + signal.SIGKILL)
    assert done.returncode in (killed if "--crash-at" in code else (0,)), done.stdout
    return done.stdout


def assert_printed(expected, printed):
    """A line of "..." stands for any lines. Another CPU may change a decimal's last digit."""
    position = 0
    for part in expected.split("...\n"):
        pieces = DECIMAL.split(part)
        pattern = DECIMAL.pattern.join(map(re.escape, pieces[::2]))
        match = re.compile(pattern).search(printed, position)
        assert match, f"This is missing:\n{part}\nfrom:\n{printed}"
        for found, shown in zip(match.groups(), pieces[1::2], strict=True):
            last_digit = 10 ** -len(shown.partition(".")[2])
            assert abs(float(found) - float(shown)) < 1.5 * last_digit, printed
        position = match.end()


@pytest.mark.parametrize("blocks", list(pages_with_code()))
def test_code_runs_as_printed_and_prints_what_follows_it(blocks):
    commands = "".join(code for language, _, code, output in blocks if language == "sh" and output)
    for language, title, code, output in blocks:
        if title:
            Path(Path(title).name).write_text(code)
        if output:
            assert_printed(output, run_python(code) if language == "python" else run_shell(code))
        elif language == "python":
            assert title and Path(title).name in commands, f"Nothing runs this:\n{code}"


def test_each_how_to_prints_a_script_of_the_examples():
    for page in [ROOT / "docs/tutorial.md", *ROOT.glob("docs/how-to/*.md")]:
        _, title, code, _ = next(b for b in BLOCK.findall(page.read_text()) if b[0] == "python")
        assert title.startswith("examples/") and code == (ROOT / title).read_text(), page.name


def test_the_index_of_the_examples_lists_each():
    index = (ROOT / "examples/README.md").read_text()
    assert [path.name for path in ROOT.glob("examples/*.py") if path.name not in index] == []


def test_yaml(capsys):
    pattern = re.compile(r"^```yaml\n(.*?)^```", re.MULTILINE | re.DOTALL)
    for text in (text for page in PAGES for text in pattern.findall(page.read_text())):
        Path("own.yaml").write_text(text)
        command("plan", f"--config={ROOT}/configs/demo.yaml", "--config=own.yaml", "--world_size=1")
        assert yaml.safe_load(text) and "1x1" in capsys.readouterr().out


def test_links():
    """MkDocs checks those of the site. This checks them as a git host shows the files."""
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            file = page.parent / target if target else page
            assert file.is_file(), (page.name, target)
            if anchor and ":::" not in file.read_text():  # Docstrings add their own anchors.
                titles = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
                assert anchor in anchors, (page.name, target, anchor)


def test_files_that_the_docs_name_exist():
    files = [path.as_posix() for path in ROOT.glob("[blt]*/**/*.py")]
    text = (ROOT / "docs/development/architecture.md").read_text()
    for name in re.findall(r"`([\w/]+\.py)`", text):
        assert any(file.endswith(f"/{name}") for file in files), name
