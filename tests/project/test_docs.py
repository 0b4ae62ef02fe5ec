"""The docs' Python runs, their YAML parses, and their links lead somewhere."""

import contextlib
import io
import logging
import os
import re
from pathlib import Path

import pytest
import yaml

from tests.harness import ROOT, command, launch

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.MULTILINE | re.DOTALL)
    return [code for page in PAGES for code in pattern.findall(page.read_text())]


EXAMPLE = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.MULTILINE | re.DOTALL)
EXAMPLES = [
    pytest.param(code, output, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, (code, output) in enumerate(EXAMPLE.findall(page.read_text()), start=1)
]


@pytest.mark.parametrize(("code", "output"), EXAMPLES)
def test_example_runs_as_printed_and_prints_what_follows_it(code, output):
    """In the printed output, "..." is for lines that are left out."""
    assert output, "An example needs a text block after it, with what it prints."
    named = re.search(r"(?:devices|nproc-per-node)=(\d+)", code)
    ranks = int(named[1]) if named else 2 if "LOCAL_WORLD_SIZE" in code else 1

    def scenario(_):
        os.environ.update(LOCAL_WORLD_SIZE=str(ranks), CUDA_VISIBLE_DEVICES="")
        logging.disable(logging.NOTSET)
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(code, {"__name__": "__main__"})
        return printed.getvalue()

    printed = launch(f"{ranks}x1", scenario)[0]
    for part in output.split("...\n"):
        assert part in printed


def test_yaml(capsys):
    for text in blocks("yaml"):
        Path("own.yaml").write_text(text)
        command("plan", f"--config={ROOT}/configs/demo.yaml", "--config=own.yaml", "--world_size=1")
        assert yaml.safe_load(text) and "1x1" in capsys.readouterr().out


def test_links():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            file = page.parent / target if target else page
            assert file.is_file(), (page.name, target)
            if anchor:
                titles = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
                assert anchor in [
                    re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles
                ]


def test_files_that_the_docs_name_exist():
    files = [path.as_posix() for path in ROOT.glob("[blt]*/**/*.py")]
    for name in re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text()):
        assert any(file.endswith(f"/{name}") for file in files), name
