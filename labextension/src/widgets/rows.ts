import type { RenderProps } from "@anywidget/types";
import { element, panel, watch } from "../dom";

type State = {
  verb: string;
  filters: string[];
  page: { filter: string; position: number; total: number; html: string };
};

function render({ model, el }: RenderProps<State>) {
  const turnTo = (position: number) => model.send({ filter: filter.value, position });
  const move = (by: number) => turnTo(model.get("page").position + by);

  const options = model.get("filters").map((title) => element("option", { value: title }, title));
  const filter = element("select", { ariaLabel: "Rows to show", onchange: () => turnTo(0) }, ...options);
  const previous = element("button", { ariaLabel: "Previous row", onclick: () => move(-1) }, "‹");
  const next = element("button", { ariaLabel: "Next row", onclick: () => move(1) }, "›");
  const number = element("input", {
    type: "number",
    min: "1",
    ariaLabel: "Row number",
    onchange: () => turnTo((number.valueAsNumber || 1) - 1),
  });
  const total = element("span", { className: "tune-muted" });
  const row = element("div", { ariaLive: "polite" });
  const controls = element("div", { className: "tune-controls" }, filter, previous, number, total, next);
  el.append(panel(model.get("verb"), controls, row));

  const mounted = new AbortController();
  watch(model, "page", mounted.signal, (page) => {
    filter.value = page.filter;
    number.value = String(page.position + 1);
    number.max = String(page.total);
    total.textContent = `of ${page.total.toLocaleString("en")}`;
    // Not `disabled`, which would throw a keyboard user's focus out of the panel.
    previous.ariaDisabled = String(page.position === 0);
    next.ariaDisabled = String(page.position === page.total - 1);
    row.innerHTML = page.html; // Escaped by the kernel's template.
  });
  return () => mounted.abort();
}

export default { render };
