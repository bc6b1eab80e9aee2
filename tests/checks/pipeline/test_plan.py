"""The split of layers for a mixed box, and the plan in words and on the page."""

from itertools import product

from hypothesis import given
from hypothesis import strategies as st

from jaxcomm.core import codec
from jaxcomm.core.pipeline_plan import PipelinePlan, PlannedStage, TimedPass, split_layers
from jaxcomm.core.report import Report
from jaxcomm.reports.merge import merge
from jaxcomm.reports.render import html, lines, plan
from tests.core.test_planning import seeded

STAGES = (
    PlannedStage((0, 1), "A100", 0, 6, 0.002, 120 << 10, ("device_put", "CuPy NCCL")),
    PlannedStage((2,), "<b>A10", 0, 2, 0.007, 17 << 10),
)
PASSES = (TimedPass(0, 0, False, 0, 0.1), TimedPass(1, 0, True, 0.1, 0.2))
PLAN = PipelinePlan(STAGES, "1F1B", 4, 2048, 0.2, 0.3, 0.21, PASSES)


@seeded
@given(st.lists(st.tuples(st.floats(0.1, 10), st.integers(1, 100)), min_size=1, max_size=4))
def test_no_split_that_fits_has_a_quicker_slowest_stage(groups):
    seconds, memory = zip(*groups, strict=True)
    layers = 2 * len(groups) + 1

    def fits(split):
        shares = zip(split, memory, strict=True)
        return sum(split) == layers and all(
            n == 1 or n * sum(memory) <= 2 * layers * m for n, m in shares
        )

    def pace(split):
        return max(n * own for n, own in zip(split, seconds, strict=True))

    split = split_layers(layers, seconds, memory)
    assert fits(split) and min(split) >= 1
    assert pace(split) == min(
        map(pace, filter(fits, product(range(1, layers + 1), repeat=len(groups))))
    )


def test_a_quick_card_with_little_memory_gets_what_it_can_hold():
    assert split_layers(12, [2.0, 1.0], [80, 80]) == [4, 8]
    assert split_layers(12, [2.0, 1.0], [80, 16]) == [8, 4]


def test_the_plan_says_what_was_faster_and_is_kept_and_drawn():
    report = codec.decode(Report, Report(plan=PLAN).to_dict())
    text = "\n".join(map(lines.as_text, plan.unless_in_a_finding(report)))
    for words in (
        "stage 0, in process 0: 6 of 8 layers on 2 x A100 (devices 0, 1); 2 ms a layer, 120 GiB",
        "to stage 1 by device_put or CuPy NCCL",
        "That is faster than an equal split (300 ms).",
        "It is about as fast as leaving out stage 1, the slowest (210 ms).",
    ):
        assert words in text
    page = html.render(report)
    assert '<span class="backward" style="left: 50.00%; width: 50.00%">B0</span>' in page
    assert "Stage 1: 2 layers" in page and "<b>A10" not in page
    assert [node.plan for node in merge({"a": report, "b": Report()}).nodes] == [PLAN, None]
