"""What the user has asked to install, and whether an environment has it."""

import contextlib
import importlib.metadata
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

from jaxcomm.core.decoding import decoded

_INCLUDE = re.compile(r"(?:-r|--requirement)[ =]*(\S+)")
_NAMES_AN_INDEX = re.compile(r"-i\b|--index-url\b|--no-index\b")


def is_a_list(wanted: str) -> bool:
    """Returns whether `wanted` is a requirements file rather than a package."""
    return os.path.isfile(wanted) and not wanted.endswith((".whl", ".tar.gz", ".zip"))


def lines_of(wanted: Iterable[str], within: Sequence[str] = ()) -> Iterator[str]:
    """Yields the requirements and options, also those in files and in the files they include."""
    for each in wanted:
        if not is_a_list(each):
            yield each
        elif (path := os.path.realpath(each)) not in within:
            text = re.sub(r"\\\r?\n", " ", "".join(decoded([Path(each).read_bytes()])))
            for line in (re.sub(r"(^|\s)#.*", "", line).strip() for line in text.splitlines()):
                if include := _INCLUDE.fullmatch(line):
                    inner = os.path.join(os.path.dirname(each), include[1])
                    yield from lines_of([inner], [*within, path])
                elif line:
                    yield line


def named_in(wanted: Iterable[str]) -> Iterator[Requirement]:
    for line in lines_of(wanted):
        with contextlib.suppress(ValueError):  # it is an option, a folder or a URL
            if line.endswith(".whl") and not line.startswith("-"):
                name, version, *_ = parse_wheel_filename(unquote(re.split(r"[/\s]", line)[-1]))
                line = f"{name}=={version}"
            yield Requirement(line.partition(" --")[0])


def names_an_index(wanted: Iterable[str]) -> bool:
    return any(map(_NAMES_AN_INDEX.match, lines_of(wanted)))


def site_of(folder: Path) -> Path:
    return next(folder.glob("lib/python*/site-packages"))


def installed_in(folder: Path) -> dict[str, str]:
    found = importlib.metadata.distributions(path=[str(site_of(folder))])
    return {canonicalize_name(each.name): each.version for each in found}


def unmet(requirements: Iterable[Requirement], installed: dict[str, str], python: str) -> list[str]:
    """Lists the installed packages whose versions are not those required. `python` is like 3.12."""
    markers = {"python_version": python, "python_full_version": f"{python}.0", "extra": ""}
    return [
        f"{each.name} {version} in place of {each.name}{each.specifier}"
        for each in requirements
        if (version := installed.get(canonicalize_name(each.name)))
        and (not each.marker or each.marker.evaluate(markers))
        and not each.specifier.contains(version, prereleases=True)
    ]


def not_from_their_urls(wanted: Iterable[str], folder: Path) -> Iterator[str]:
    for each in (each for each in named_in(wanted) if each.url and not each.marker):
        for own in importlib.metadata.distributions(name=each.name, path=[str(site_of(folder))]):
            if own.read_text("direct_url.json") is None:
                yield f"{each.name} {own.version} from an index, in place of its URL"


def python_of(folder: Path) -> str:
    return site_of(folder).parent.name.removeprefix("python")
