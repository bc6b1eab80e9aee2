"""The packages that a user's code imports, among those that are installed beside jaxcomm."""

import ast
import importlib.metadata
import itertools
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from packaging.utils import canonicalize_name

_COME_WITH_JAX = {"jax", "jaxlib", "jax_plugins", "jaxcomm", "ml_dtypes", "numpy", "scipy"}
_MOST_FILES = 2000


def packages_used_by(words: Sequence[str]) -> list[str]:
    """Lists the packages that case files or a command import. Those installed from a folder or a
    URL are left out, as the index may have somebody else's package of that name."""
    modules = [after for before, after in itertools.pairwise(words) if before == "-m"]
    modules += [name for name in words[:1] if name == "pytest"]
    files = [file for word in words for file in _files_of(word.partition("::")[0], bool(modules))]
    roots = list(dict.fromkeys([*(file.parent for file in files), Path()]))
    seen, outside = set[Path](), set[str]()
    while modules or (files and len(seen) < _MOST_FILES):
        if modules:
            if (name := modules.pop()).partition(".")[0] in _COME_WITH_JAX:
                continue
            own = [file for root in roots for file in _own_files(root, name)]
            files += own
            outside |= set() if own else {name.partition(".")[0]}
        elif (file := files.pop()) not in seen:
            seen.add(file)
            modules += _imported_by(file)
    providers = importlib.metadata.packages_distributions()
    found = {each for name in outside for each in providers.get(name, ())}
    return sorted(canonicalize_name(name) for name in found if _is_from_an_index(name))


def _files_of(word: str, takes_folders: bool) -> list[Path]:
    if takes_folders and os.path.isdir(word):
        return [file for name in ("test_*.py", "conftest.py") for file in Path(word).glob(name)]
    return [Path(word)] if word.endswith(".py") and os.path.isfile(word) else []


def _own_files(root: Path, module: str) -> Iterator[Path]:
    """Yields the files under `root` of a module and of its parent packages."""
    for part in module.split("."):
        root /= part
        candidates = (Path(f"{root}.py"), root / "__init__.py", root / "__main__.py")
        yield from filter(os.path.isfile, candidates)


def _imported_by(file: Path) -> Iterator[str]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError):  # running the file will report the error
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = file.parent.parts[: len(file.parent.parts) + 1 - node.level]
            start = [*(package if node.level else ()), *filter(None, [node.module])]
            yield from (".".join([*start, each.name]) for each in node.names)


def _is_from_an_index(name: str) -> bool:
    return importlib.metadata.distribution(name).read_text("direct_url.json") is None
