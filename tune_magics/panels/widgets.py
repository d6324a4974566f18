"""The anywidget classes. Their HTML comes from the templates; labextension/src adds charts and controls."""

from collections.abc import Callable
from typing import Any

import anywidget
import traitlets

from tune_magics.panels.markup import STATIC, stylesheet


def _built(name: str) -> str:
    return (STATIC / name).read_text(encoding="utf-8")


class PanelWidget(anywidget.AnyWidget):
    _css = stylesheet()

    def __init__(self, on_request: Callable[[dict[str, Any]], None] | None = None, **traits: Any) -> None:
        super().__init__(**traits)
        if on_request:
            self.on_msg(lambda _, request, __: on_request(request))

    def __repr__(self) -> str:
        return "(This panel is interactive while its kernel runs.)"


class JobWidget(PanelWidget):
    _esm = _built("job.js")
    _css = stylesheet() + _built("job.css")
    verb = traitlets.Unicode().tag(sync=True)
    status_html = traitlets.Unicode().tag(sync=True)
    details_html = traitlets.Unicode().tag(sync=True)
    curve = traitlets.Dict().tag(sync=True)


class RowsWidget(PanelWidget):
    _esm = _built("rows.js")
    verb = traitlets.Unicode().tag(sync=True)
    filters = traitlets.List[str]().tag(sync=True)
    page = traitlets.Dict().tag(sync=True)


class ChatWidget(PanelWidget):
    _esm = _built("chat.js")
    transcript_html = traitlets.Unicode().tag(sync=True)
    busy = traitlets.Bool().tag(sync=True)
