"""Starts a command in a copy of the working folder: guard.py PLAN.json COMMAND...

It runs with `python -I -S`, and needs only the standard library.
"""

import ctypes
import json
import os
import re
import signal
import struct
import sys
from pathlib import Path

_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_RDONLY, _MS_REMOUNT, _MS_BIND, _MS_REC, _MS_SLAVE = 1, 32, 4096, 16384, 1 << 19
_LOCKED_FLAGS = {b"nosuid": 2, b"nodev": 4, b"noexec": 8}  # a remount must repeat these
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_PR_SET_NO_NEW_PRIVS = 38
# Landlock's rights to change something, by the version of its interface, and those for one file.
_TO_CHANGE, _TO_CHANGE_A_FILE = {1: 0x1FF2, 2: 0x3FF2, 3: 0x7FF2}, 0x4002
_libc = ctypes.CDLL(None, use_errno=True)


def main(plan_file: str, *command: str) -> None:
    plan = json.loads(Path(plan_file).read_text())
    if plan["method"] == "mount":
        _enter_a_namespace()
        _mount("/", plan["view"], _MS_BIND | _MS_REC)
        _make_read_only(plan["view"], [plan["view"] + each for each in plan["originals"]])
        for path in plan["exposed"]:
            _mount(path, path, _MS_BIND | _MS_REC)
            _make_read_only(path, [path])
        _mount(plan["copy"], plan["folder"], _MS_BIND)
    elif plan["method"] == "landlock":
        _forbid_changes({Path(path) for path in (*plan["originals"], *plan["exposed"])})
    os.chdir(plan["folder" if plan["method"] == "mount" else "copy"])
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execv(command[0], command)


def _enter_a_namespace() -> None:
    user, group = os.geteuid(), os.getegid()
    if _libc.unshare(_CLONE_NEWNS):
        _checked(_libc.unshare(_CLONE_NEWNS | _CLONE_NEWUSER))
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    _mount("", "/", _MS_REC | _MS_SLAVE)


def _make_read_only(top: str, needed: list[str]) -> None:
    """Remounts all below `top`. A mount may refuse, unless it holds a part of what is `needed`."""
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        escaped, options = line.split()[4:6]
        point = os.fsdecode(re.sub(rb"\\(\d{3})", lambda x: bytes([int(x[1], 8)]), escaped))
        if Path(point).is_relative_to(top):
            flags = sum(_LOCKED_FLAGS.get(option, 0) for option in options.split(b","))
            try:
                _mount("", point, _MS_REMOUNT | _MS_BIND | _MS_RDONLY | flags)
            except OSError:
                if any(os.path.commonpath([point, each]) in (point, each) for each in needed):
                    raise


def _mount(source: str, target: str, flags: int) -> None:
    paths = map(os.fsencode, (source, target))
    _checked(_libc.mount(*paths, None, ctypes.c_ulong(flags), None))


def _forbid_changes(kept: set[Path]) -> None:
    """Landlock can only allow, so this allows all that lies beside the way to the originals."""
    version = _checked(_libc.syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), 1))
    rights = _TO_CHANGE[min(version, max(_TO_CHANGE))]
    attributes = struct.pack("Q", rights)
    rules = _checked(_libc.syscall(_CREATE_RULESET, attributes, ctypes.c_size_t(8), 0))
    above = {parent for path in kept for parent in path.parents}
    open_ = (each for each in above if kept.isdisjoint([each, *each.parents]))
    for path in (x for each in open_ if os.access(each, os.R_OK) for x in each.iterdir()):
        try:
            descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
        except OSError:
            continue
        if not (path in above or path in kept or path.is_symlink()):
            allowed = rights if path.is_dir() else rights & _TO_CHANGE_A_FILE
            _libc.syscall(_ADD_RULE, rules, 1, struct.pack("=Qi", allowed, descriptor), 0)
        os.close(descriptor)
    _checked(_libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
    _checked(_libc.syscall(_RESTRICT_SELF, rules, 0))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except OSError as error:
        sys.exit(f"jaxcomm cannot start this in a copy of the working folder: {error}")
