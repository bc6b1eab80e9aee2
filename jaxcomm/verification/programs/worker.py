"""The worker of verify and sweep: it loads each case that it is sent, and examines it."""

import linecache
import os
import sys
import types
from pathlib import Path

import jax

from jaxcomm.core.errors import UsageError, call_users
from jaxcomm.core.events import Done, Failed, NotTested, Phase
from jaxcomm.core.wire import Emit
from jaxcomm.device import backend
from jaxcomm.engine.requests import StartBackend
from jaxcomm.engine.worker.channel import Channel
from jaxcomm.verification.events import CaseProgress, DevicesNeeded, Examine
from jaxcomm.verification.programs.compare import NoReference, examine, subject_of
from jaxcomm.verification.programs.costs import measuring
from jaxcomm.verification.programs.exactly import examine_exactly
from jaxcomm.verification.programs.keeping import Keeper
from jaxcomm.verification.programs.team import NoReplay, not_replayed
from jaxcomm.verification.programs.tracing.layout import TooFewDevices
from jaxcomm.verification.programs.tracing.trace import VerifyRequest

_REQUIRED = ("fn", "make_args", "MESH", "IN_SPECS", "OUT_SPECS")
_MODULE = "jaxcomm_case"


def main(channel: Channel) -> None:
    request = channel.receive()
    assert isinstance(request, StartBackend)
    backend.start(request, channel)
    channel.emit(Done())
    x64 = jax.config.read("jax_enable_x64")
    while isinstance(case := channel.receive(), Examine):
        jax.config.update("jax_enable_x64", x64)  # the last case may have set it
        try:
            channel.emit(Phase("load the case", "import"))
            loaded = load_case_file(case.path, case.source)
            if case.exactly:
                examine_exactly(loaded, channel.emit, case.stepwise)
            else:
                _examine(loaded, case, channel.emit)
        except NoReference as error:
            channel.emit(Failed(str(error), cause="no-reference"))
        except NoReplay as error:
            channel.emit(not_replayed(error))
            channel.emit(Done())
        except UsageError as error:
            if isinstance(error, TooFewDevices):
                channel.emit(DevicesNeeded(error.needed))
            channel.emit(Failed(str(error)))
        except (Exception, SystemExit) as error:
            channel.fail(error)
        else:
            channel.emit(Done())


def _examine(request: VerifyRequest, case: Examine, emit: Emit) -> None:
    is_of_shapes = any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(request.args))
    if is_of_shapes and not case.target:
        raise UsageError("make_args returns shapes, which can only be compiled: give --target")
    if case.target and not case.resume:
        from jaxcomm.verification.programs.costs import target

        emit(Phase("trace the function", "trace"))
        target.compile_for(case.target, target.by_shapes(request), "", emit)
        emit(CaseProgress("op by op"))
    if is_of_shapes or (case.target and not case.judges):
        return
    subject = subject_of(request, emit)
    if case.judges:
        keeper = Keeper(emit) if case.keeps_values else None
        examine(subject, emit, case.searches, keeper, case.resume, supervised=True)
    if case.measures and not case.resume:
        emit(CaseProgress("variants"))
        emit(measuring.uses_of(subject.reference.program.jaxpr))
        with NotTested.if_refused("its cost", emit):
            if not case.target:
                measuring.of_a_case(subject.reference.program, emit)


def load_case_file(path: str, source: str | None = None) -> VerifyRequest:
    """Runs the file, or `source` under that name. Its neighbours can be imported."""
    if source is None:
        sys.path.insert(0, os.path.dirname(os.path.abspath(path)))
    else:
        linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
    module = sys.modules[_MODULE] = types.ModuleType(_MODULE)
    module.__file__ = os.path.abspath(path)
    text = Path(path).read_bytes() if source is None else source
    exec(compile(text, path, "exec", dont_inherit=True), vars(module))
    if missing := [name for name in _REQUIRED if not hasattr(module, name)]:
        raise UsageError(f"it does not define {', '.join(missing)}")
    args = call_users(module.make_args)
    if not isinstance(args, (tuple, list)):
        raise UsageError(f"make_args must return a tuple of arguments, not a {type(args).__name__}")
    return VerifyRequest(
        module.fn,
        tuple(args),
        module.MESH,
        module.IN_SPECS,
        module.OUT_SPECS,
        getattr(module, "expected", None),
        mesh_dependent=bool(getattr(module, "MESH_DEPENDENT", False)),
        owns_args=not hasattr(module, "expected"),
    )
