"""The Runs widget. Its HTML comes from the templates; labextension/src/widgets/runs.ts sorts it and draws the curves."""

import traitlets

from tune_magics.panels.markup import STATIC, stylesheet
from tune_magics.panels.widgets import PanelWidget


class RunsWidget(PanelWidget):
    _esm = (STATIC / "runs.js").read_text(encoding="utf-8")
    _css = stylesheet() + (STATIC / "runs.css").read_text(encoding="utf-8")
    table_html = traitlets.Unicode().tag(sync=True)
    twin = traitlets.Unicode().tag(sync=True)
    chosen = traitlets.Dict().tag(sync=True)
