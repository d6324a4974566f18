"""A widget that pages through rows, all of them or those of one group."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any


def show_rows(verb: str, groups: Mapping[str, Sequence[int]], row_html: Callable[[int], str]) -> None:
    """`groups` has the indices of each group's rows, by its title. The first is shown first."""
    from IPython.display import display

    from tune_magics.panels.widgets import RowsWidget

    def page(group: str, position: int) -> dict[str, Any]:
        indices = groups[group]
        position = min(max(position, 0), len(indices) - 1)
        return {
            "filter": group,
            "position": position,
            "total": len(indices),
            "html": row_html(indices[position]),
        }

    def turn_to(request: dict[str, Any]) -> None:
        widget.page = page(request["filter"], int(request["position"]))

    titles = [title for title, indices in groups.items() if indices]
    widget = RowsWidget(turn_to, verb=verb, filters=titles, page=page(titles[0], 0))
    display(widget)
