"""Reads the package indexes that pip uses, which uv does not read by itself."""

import configparser
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from jaxcomm.core.errors import UsageError

_FOR_UV = {
    "cert": "SSL_CERT_FILE",
    "client-cert": "SSL_CLIENT_CERT",
    "proxy": "ALL_PROXY",
    "trusted-host": "UV_INSECURE_HOST",
}


@dataclass(frozen=True)
class PipSettings:
    values: Mapping[str, str]

    @classmethod
    def read(cls) -> "PipSettings":
        values: dict[str, str] = {}
        parser = configparser.RawConfigParser(strict=False)
        try:
            parser.read(_files(), encoding="utf-8-sig")
        except (configparser.Error, UnicodeError) as error:
            raise UsageError(f"cannot read pip's settings: {str(error).splitlines()[0]}") from None
        for section in filter(parser.has_section, ("global", "install")):
            values |= {name.replace("_", "-"): text for name, text in parser.items(section)}
        for name, text in os.environ.items():
            if name.startswith("PIP_") and text:
                values[name[4:].lower().replace("_", "-")] = text
        return cls(values)

    def _all(self, name: str) -> list[str]:
        return self.values.get(name, "").split()

    @property
    def has_extra_indexes(self) -> bool:
        return bool(self._all("extra-index-url"))

    @property
    def has_no_order(self) -> bool:
        """Tells whether any of pip's indexes may be the private one, and any the public one."""
        return self.has_extra_indexes and bool(self._all("index-url"))

    def as_requirements(self, with_its_index: bool) -> str:
        """Returns the lines of a requirements file, which yield to uv's own settings.

        uv takes a package only from the first index that has it, and asks its default index last.
        """
        main = self._all("index-url")[: int(with_its_index)]
        # Where uv has a default index of its own, pip's must still come before it.
        lines = [f"--extra-index-url {url}" for url in (*self._all("extra-index-url"), *main)]
        lines += [f"--index-url {url}" for url in main]
        if self.values.get("no-index", "").lower() in ("1", "true", "yes", "on"):
            lines = ["--no-index"]
        links = (os.path.expanduser(x.removeprefix("file://")) for x in self._all("find-links"))
        lines += [
            f"--find-links {link if '://' in link else os.path.abspath(link)}"
            for link in links
            if "://" in link or os.path.exists(link)
        ]
        return "".join(f"{line}\n" for line in lines)

    def environment(self) -> dict[str, str]:
        """Returns this process's variables, with pip's settings added for uv."""
        means = {own: " ".join(self._all(name)) for name, own in _FOR_UV.items() if self._all(name)}
        if self.has_no_order:  # so a package is chosen among them as pip chooses it
            means["UV_INDEX_STRATEGY"] = "unsafe-best-match"
        return {**means, **os.environ}


def _files() -> Iterator[str]:
    """Yields pip's files in its order, in which the last one wins."""
    own = os.environ.get("PIP_CONFIG_FILE", "")
    if own == os.devnull:
        return
    for folder in (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep):
        yield os.path.join(folder, "pip", "pip.conf")
    yield "/etc/pip.conf"
    if not os.path.exists(own):
        yield os.path.expanduser("~/.pip/pip.conf")
        home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
        yield os.path.join(home, "pip", "pip.conf")
    yield os.path.join(sys.prefix, "pip.conf")
    yield own
