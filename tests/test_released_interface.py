"""What a release has offered stays. The sample was printed at a9d8fed: never edit it."""

from tests.command import ROOT
from tests.interface import facts

RELEASED = (ROOT / "tests" / "samples" / "interface-a9d8fed.txt").read_text().splitlines()
IN_THE_CHANGELOG = [
    "gate --cases: StoreAction nargs=None default=500",
    "gate CASE.py: StoreAction nargs=+ default=None required",
]


def test_no_command_option_check_cause_key_or_python_name_is_gone_or_changed():
    assert len(RELEASED) > 800
    assert sorted(set(RELEASED) - set(facts())) == IN_THE_CHANGELOG


def test_nothing_new_is_required():
    new = [fact for fact in facts() if fact not in RELEASED]
    required = [fact.removesuffix(" required") for fact in new if fact.endswith(" required")]
    # A key within a new record cannot be missing from a report that was saved without the record.
    added = {fact.removesuffix(" required") for fact in new}
    assert [x for x in required if x.rpartition(".")[0].removesuffix("[]") not in added] == []
