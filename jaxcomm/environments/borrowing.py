"""Lends the packages that are installed beside jaxcomm to an environment with another JAX.

No index is asked for them, so a private package can never be taken for a stranger's.
"""

import functools
import importlib.metadata
import json
import os
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from importlib.metadata import Distribution
from pathlib import Path

from packaging.utils import canonicalize_name

from jaxcomm.environments import requirements

# Public libraries whose releases follow JAX's. Only these are ever installed unasked.
_FOLLOW_JAX = re.compile(
    r"flax|optax|chex|orbax-checkpoint|equinox|dm-haiku|jaxtyping|treescope|qwix|aqtp"
    r"|diffrax|lineax|optimistix|distrax|rlax|numpyro|blackjax|jaxopt|keras|ml-dtypes|numpy|scipy"
)
_OF_JAX = re.compile(r"jax|jaxlib|jax-(cuda|rocm)\d*-.*|libtpu.*|nvidia-.*")
_FOLDER, _NOT_LENT = "borrowed", "not-lent.json"


def is_public(name: str) -> bool:
    return any(each.fullmatch(canonicalize_name(name)) for each in (_OF_JAX, _FOLLOW_JAX))


def misfits(folder: Path) -> list[str]:
    """Lists the user's public libraries that do not suit the environment's JAX or Python."""
    installed, python = requirements.installed_in(folder), requirements.python_of(folder)
    return [
        name
        for name, own in _distributions().items()
        if _FOLLOW_JAX.fullmatch(name)
        and name not in installed
        and own.read_text("direct_url.json") is None
        and "+" not in own.version  # or it is a build of the user's own
        and (
            python != _own_python()
            or requirements.unmet(requirements.named_in(own.requires or ()), installed, python)
        )
    ]


def pins_for(wanted: Sequence[str], only_named: bool) -> str:
    """Pins what may be private to the version that the user has, unless another is asked for."""
    own = {name: each.version for name, each in _distributions().items() if not is_public(name)}
    named = {str(canonicalize_name(each.name)): each for each in requirements.named_in(wanted)}
    return "".join(
        f"{name}=={version}\n"
        for name, version in own.items()
        if (asked := named.get(name)) or not only_named
        if not asked or (not asked.url and asked.specifier.contains(version, prereleases=True))
    )


def lend(folder: Path) -> None:
    """Puts the user's other packages on the environment's path, after its own."""
    installed, python = requirements.installed_in(folder), requirements.python_of(folder)
    kept_back, not_lent = set[Path](), set[str]()
    for name, own in _distributions().items():
        is_unfit = python != _own_python() and _is_compiled(own) and name not in installed
        if name in installed or is_unfit or re.match(r"jax($|lib$|-cuda|-rocm)|libtpu", name):
            tops = {file.parts[0] for file in own.files or ()}
            # Other packages may share a folder without an __init__.py, such as google or nvidia.
            places = {Path(str(own.locate_file(top))) for top in tops}
            kept_back |= {each for each in places if not _is_a_namespace(each)}
            not_lent |= {top.partition(".")[0] for top in tops} if is_unfit else set()
    draft = folder / f"{_FOLDER}-{os.getpid()}"
    draft.mkdir()
    for entry in (entry for site in _sites() for entry in sorted(site.iterdir())):
        if entry not in kept_back and not os.path.lexists(draft / entry.name):
            (draft / entry.name).symlink_to(entry)
    shutil.rmtree(folder / _FOLDER, ignore_errors=True)
    draft.rename(folder / _FOLDER)
    (folder / _NOT_LENT).write_text(json.dumps(sorted(not_lent)))
    line = f"import site; site.addsitedir({str(folder / _FOLDER)!a})\n"
    (requirements.site_of(folder) / "zz-borrowed.pth").write_text(line)


def not_lent(folder: Path) -> list[str]:
    """Lists the user's modules that were compiled for another Python than the environment's."""
    path = folder / _NOT_LENT
    return list(json.loads(path.read_text())) if path.exists() else []


def _sites() -> Iterator[Path]:
    names = ("site-packages", "dist-packages")
    return (path for path in map(Path, sys.path) if path.name in names and path.is_dir())


@functools.cache
def _distributions() -> dict[str, Distribution]:
    found = importlib.metadata.distributions(path=list(map(str, _sites())))
    return {canonicalize_name(each.name): each for each in reversed(list(found)) if each.name}


def _own_python() -> str:
    return f"{sys.version_info.major}.{sys.version_info.minor}"


def _is_compiled(own: Distribution) -> bool:
    return any(".cpython-" in file.name and file.suffix == ".so" for file in own.files or ())


def _is_a_namespace(path: Path) -> bool:
    is_ordinary = path.suffix or path.name == "jax_plugins" or (path / "__init__.py").exists()
    return path.is_dir() and not is_ordinary
