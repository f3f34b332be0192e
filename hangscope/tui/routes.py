"""Which view a tab, a link or a name leads to, within one capture."""

from __future__ import annotations

import re

from hangscope.model.capture import LogEvent
from hangscope.model.diagnosis import Address
from hangscope.tui.views.collectives import Collectives
from hangscope.tui.views.hosts import Hosts
from hangscope.tui.views.log import LogLine
from hangscope.tui.views.rank import Rank
from hangscope.tui.views.stacks import Stacks
from hangscope.tui.views.verdict import Verdict
from hangscope.tui.views.view import TABS, Tab, View
from hangscope.verdict.overview import Inspection

_VIEWS = {"verdict": Verdict, "stacks": Stacks, "collectives": Collectives, "rank": Rank}


class Routes:
    def __init__(self, inspection: Inspection, like: View | None = None) -> None:
        """If `like` shows a rank of another capture, start the Rank tab at the same rank."""
        self.inspection = inspection
        self._tabs: dict[Tab, View] = {}
        if isinstance(like, Rank):
            self._tabs["rank"] = Rank(inspection, like.address)

    def tab(self, tab: Tab) -> View:
        """Return a tab's view. It is the same one each time, so that it keeps its place."""
        if tab not in self._tabs:
            self._tabs[tab] = _VIEWS[tab](self.inspection)
        return self._tabs[tab]

    def view_of(self, target: object) -> View:
        if isinstance(target, Address):
            self._tabs["rank"] = Rank(self.inspection, target)
            return self._tabs["rank"]
        if isinstance(target, LogEvent):
            return LogLine(self.inspection, target)
        if isinstance(target, View):
            return target
        return self.tab(next(tab for tab in TABS if tab == target))

    def named(self, name: str) -> View | None:
        """Return the view of the rank or host with this name, or None."""
        if number := re.fullmatch(r"(?:rank *)?([0-9]{1,9})", name):
            is_known = int(number[1]) in self.inspection.states.ranks
            return self.view_of(Address(int(number[1]))) if is_known else None
        first = self.inspection.overview.rank_map.first_ranks.get(name)
        return None if first is None else Hosts(self.inspection, first)
