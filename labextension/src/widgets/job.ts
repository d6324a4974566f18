import type { RenderProps } from "@anywidget/types";
import { element, panel, watch } from "../dom";
import { type Curve, LossChart } from "../loss-chart";

type State = { verb: string; status_html: string; details_html: string; curve: Curve };

function render({ model, el }: RenderProps<State>) {
  const status = element("div");
  const plot = element("div", { className: "tune-chart", role: "img", ariaLabel: "Loss by step" });
  const details = element("div");
  el.append(panel(model.get("verb"), status, plot, details));

  const chart = new LossChart(plot);
  const mounted = new AbortController();
  // The kernel's templates have escaped all data in this HTML.
  watch(model, "status_html", mounted.signal, (html) => (status.innerHTML = html));
  watch(model, "details_html", mounted.signal, (html) => (details.innerHTML = html));
  watch(model, "curve", mounted.signal, (curve) => chart.draw(curve));
  return () => {
    mounted.abort();
    chart.destroy();
  };
}

export default { render };
