"""What is remembered of a function, and of each of its programs, from call to call."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from jaxcomm.device.compat import internals, primitives
from jaxcomm.verification.programs.live import copies
from jaxcomm.verification.programs.live.calls import Call
from jaxcomm.verification.programs.live.course import Course
from jaxcomm.verification.programs.live.schedule import Track
from jaxcomm.verification.programs.live.sentinel import Watchlist
from jaxcomm.verification.programs.reference.reruns import Reference
from jaxcomm.verification.programs.storage import Values
from jaxcomm.verification.programs.tracing import jaxprs, precision

_PROGRAMS_KEPT = 4  # all programs of one name keep as many calls as this many may each


@dataclass(eq=False)
class Function:
    """All programs of one name, as a loop may recreate a function each time.

    Those that run on one device are a function of their own.
    """

    is_alone: bool
    calls: int = 0
    shared_calls: int = 0  # those that spanned processes, which all count alike
    kept: Counter[int] = field(default_factory=Counter)  # calls, by their programs' numbers
    size: int = 0  # of its arguments
    differentiates: bool = False
    feeds_itself: bool = False
    went_wrong: bool = False  # so its later values are meaningless
    noise: dict[str, Values] = field(default_factory=dict)  # of its last results
    tracks: dict[str, Track] = field(default_factory=dict)  # by program identity
    courses: dict[Any, Course] = field(default_factory=dict)  # by the form of arguments and results
    parted: copies.Parted = field(default_factory=dict)

    def is_to_be_kept(self, variant: "Variant | None", steps: int) -> bool:
        is_early = variant is None or self.kept[variant.track.number] < steps
        return is_early and self.kept.total() < _PROGRAMS_KEPT * steps and not self.went_wrong

    @property
    def is_a_step(self) -> bool:
        return self.differentiates or self.feeds_itself


@dataclass(eq=False)
class Variant:
    """A function with one signature of arguments."""

    function: Function
    track: Track
    devices: tuple[int, ...] = ()
    size: int = 0
    reference: Reference | None = None  # without inputs
    trace: object = None  # the jaxpr that JAX had for it then
    constants: tuple[str, ...] = ()  # digests of the values in that program
    obstacle: str = ""  # why it can never be replayed
    course: Course | None = None
    probed: Watchlist | None = None
    differentiates: bool = True
    is_manual: bool = False
    is_coarse: bool = True
    spans_processes: bool = False

    @property
    def turns(self) -> int:
        """Counts the calls by which it is scheduled. One process may make others by itself."""
        return self.function.shared_calls if self.spans_processes else self.function.calls

    def describe(self, jaxpr: internals.Jaxpr) -> None:
        sites = list(jaxprs.sites(jaxpr))
        self.differentiates = any(internals.is_of_a_gradient(site.equation) for site in sites)
        self.is_manual = any(site.name in primitives.MANUAL for site in sites)
        self.is_coarse = precision.is_coarse(jaxpr)

    def reference_for(self, call: Call) -> Reference | None:
        """Returns the reference of an earlier call, if this one runs the very same program."""
        if call.target.is_traced_at_each_call or call.refs_of_its_closure:
            return None
        return self.reference if self.trace is (call.trace and call.trace.jaxpr) else None
