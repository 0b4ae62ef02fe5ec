"""MkDocs hooks that put the README, the changelog and CONTRIBUTING.md on the site.

Every link is written as it works in the repository, and is translated here.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

PAGE_OF = {
    "README.md": "index.md",
    "CHANGELOG.md": "changelog.md",
    "CONTRIBUTING.md": "development/contributing.md",
}
SOURCE_OF = {page: source for source, page in PAGE_OF.items()}
CODE_OR_LINK = re.compile(
    r"^ *```.*?^ *```|`[^`]*`|\[(?P<text>[^\]]*)\]\((?P<path>[^)#:\s]+)(?P<anchor>#[^)]*)?\)",
    re.MULTILINE | re.DOTALL,
)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add a page for each file of the repository's root, in place of any stub."""
    root = Path(config.docs_dir).parent
    for source, page in PAGE_OF.items():
        if stub := files.get_file_from_path(page):
            files.remove(stub)
        files.append(File.generated(config, page, abs_src_path=str(root / source)))
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    """Point links at the site's pages. A link to a file that is not on the site becomes text."""
    root, own = Path(config.docs_dir).parent, page.file.src_uri
    written_in = posixpath.dirname(SOURCE_OF.get(own, f"docs/{own}"))

    if own.startswith("troubleshooting/"):
        page.meta["search"] = {"boost": 3}  # Most searches for a sentence are for a message.

    def translated(match: re.Match[str]) -> str:
        if match["path"] is None:
            return match[0]
        target = posixpath.normpath(posixpath.join(written_in, match["path"]))
        if target not in PAGE_OF and not target.startswith("docs/"):
            return match["text"] if (root / target).exists() else match[0]  # MkDocs reports it.
        on_site = PAGE_OF.get(target, target.removeprefix("docs/"))
        path = posixpath.relpath(on_site, posixpath.dirname(own) or ".")
        return f"[{match['text']}]({path}{match['anchor'] or ''})"

    return CODE_OR_LINK.sub(translated, markdown)
