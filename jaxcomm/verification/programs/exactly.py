"""The quick examination of a generated case, whose data leaves no room for rounding."""

import jax
import numpy as np

from jaxcomm.core.events import Comparison, Phase
from jaxcomm.device import compat, fingerprint, oracles
from jaxcomm.device.supervisor_link import Emit
from jaxcomm.verification.programs.examine import devices_of, run_sharded, shares_of
from jaxcomm.verification.programs.traced import Request, Subject


def examine_exactly(request: Request, emit: Emit) -> None:
    emit(Phase("compile and run the function on one device", "compile"))
    on_one_device = jax.jit(request.expected or request.fn).lower(*request.args)
    right = jax.tree.leaves(compat.compiled(on_one_device, "least")(*request.args))
    subject = Subject(request)
    outputs, _ = run_sharded(subject, emit, "unoptimised")
    got = dict(zip(subject.names, map(shares_of, outputs), strict=True))
    wrong = oracles.exact(got, dict(zip(subject.names, map(np.asarray, right), strict=True)))
    emit(Comparison("result", "exact", devices_of(outputs), wrong, digest=fingerprint.digest(got)))
