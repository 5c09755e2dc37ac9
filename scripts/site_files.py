"""An MkDocs hook that gives the site the repository's layout, so that a relative link works in both."""

import posixpath
import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
_RELATIVE_LINK = re.compile(r"\]\(([^)#:]+)[)#]")


def on_files(files: Files, config: Any) -> Files:
    """The theme's files, the README, docs/, and all that their links lead to. MkDocs reports the links that fail."""
    in_docs = [file for file in files if file.src_dir == config.docs_dir]
    waiting, found = ["README.md", *(f"docs/{file.src_uri}" for file in in_docs)], set()
    while waiting:
        path = waiting.pop()
        if path in found or path.startswith(("../", "/")) or not (ROOT / path).is_file():
            continue
        found.add(path)
        links = _RELATIVE_LINK.findall((ROOT / path).read_text("utf-8")) if path.endswith(".md") else []
        waiting += [posixpath.normpath(posixpath.join(posixpath.dirname(path), link)) for link in links]
    ours = [File(path, str(ROOT), config.site_dir, config.use_directory_urls) for path in sorted(found)]
    return Files([*(file for file in files if file.src_dir != config.docs_dir), *ours])
