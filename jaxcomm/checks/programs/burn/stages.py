"""A pipeline between the two halves of the cards, by turns with the burn's other work."""

from jaxcomm.checks.programs.cards import Cards, Checked
from jaxcomm.checks.programs.pipeline import judging
from jaxcomm.checks.programs.pipeline.checks import mlp_pipeline
from jaxcomm.checks.programs.pipeline.links import Links
from jaxcomm.checks.programs.pipeline.schedules import ONE_F_ONE_B
from jaxcomm.core.text import name_devices
from jaxcomm.core.topology import split_evenly

_BALLAST = 1 / 4  # of the usual, as the memory test leaves little room


class Stages:
    name = ONE_F_ONE_B

    def __init__(self, cards: Cards) -> None:
        self._cards = cards
        self._links = Links(cards.context, split_evenly(cards.devices, 2))

    def step(self) -> list[Checked]:
        cards, detail = self._cards, ""
        pipeline = mlp_pipeline(self._links, self.name, cards.seed(), ballast=_BALLAST)
        verdict = judging.judged_run(pipeline)
        for wrong in (each for each in verdict.comparisons if each.mismatches):
            order = ", but right if the host waits for each hop" * wrong.unordered
            detail = f"{wrong.what} ({name_devices(wrong.devices)}){order}"
        return [Checked(d, 1, int(not verdict.is_right), detail, joint=True) for d in cards.devices]
