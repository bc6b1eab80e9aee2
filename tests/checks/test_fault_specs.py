"""The text of --inject."""

import pytest

from jaxcomm.core.errors import UsageError
from jaxcomm.core.faults import Fault, parse_fault


@pytest.mark.parametrize(
    ("spec", "fault"),
    [
        ("nan,device=2", Fault("nan", (2,))),
        ("nan,link=2-1,unless=A=Ring,Tree", Fault("nan", (1, 2), ("A", "Ring,Tree"))),
        ("hang, device=0, rate=.03", Fault("hang", (0,), rate=0.03)),
        ("hang,device=0,rate=1e-7", Fault("hang", (0,), rate=1e-7)),
        ("nan,device=0,min-size=1.5KiB", Fault("nan", (0,), min_size=1536)),
        (
            "nan,device=0,unless=A=1,min-size=2M,rate=0.5",
            Fault("nan", (0,), ("A", "1"), 0.5, 2**21),
        ),
    ],
)
def test_a_spec_is_read_and_written_back(spec, fault):
    assert parse_fault(spec) == fault == parse_fault(str(fault))


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        *((f"rate={rate}", "rate must be") for rate in ("0", "1.5", "nan", "3%", "")),
        ("min-size=-1", "min-size takes"),
        ("rate=0.1,rate=0.2", "twice"),
        ("often", "may follow the target"),
    ],
)
def test_a_bad_option_is_named(options, complaint):
    with pytest.raises(UsageError, match=complaint):
        parse_fault(f"nan,device=0,{options}")
