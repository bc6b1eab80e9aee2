"""Folders whose files must stay as they are."""

import pytest

from jaxcomm.workspace import folder as workspace


def require_guard(method):
    if not workspace.works(method):
        pytest.skip(f"this kernel does not offer the guard {method}")


def sparse(path, size=20 << 30):
    with open(path, "wb") as file:
        file.write(b"data")
        file.truncate(size)


def contents(folder):
    """Each entry's time and size, with a file's first bytes."""

    def described(path):
        if not path.is_file():
            return path.lstat().st_mtime_ns
        with open(path, "rb") as file:
            return path.stat().st_mtime_ns, path.stat().st_size, file.read(100)

    return {path: described(path) for path in [folder, *folder.rglob("*")]}
