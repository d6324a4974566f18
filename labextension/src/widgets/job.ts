import type { RenderProps } from "@anywidget/types";
import { element, panel, setHtml, watch } from "../dom";

type State = { verb: string; status_html: string; details_html: string };

function render({ model, el }: RenderProps<State>) {
  const status = element("div");
  const details = element("div");
  el.append(panel(model.get("verb"), status, details));

  const mounted = new AbortController();
  watch(model, "status_html", mounted.signal, (html) => setHtml(status, html));
  watch(model, "details_html", mounted.signal, (html) => setHtml(details, html));
  return () => mounted.abort();
}

export default { render };
