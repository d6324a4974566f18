import type { RenderProps } from "@anywidget/types";
import { element, panel, watch } from "../dom";

interface Control {
  name: string;
  label: string;
  value: string | number;
  range?: [min: number, max: number, step: number];
}

type State = { entry_html: string; controls: Control[]; result_html: string; error: string };

function render({ model, el }: RenderProps<State>) {
  const values: Record<string, string> = {};
  const result = element("div", { ariaLive: "polite" });
  // One request at a time, or a dragged slider would queue more than the model can answer.
  let changed = false;
  const send = () => {
    changed = result.ariaBusy === "true";
    if (changed) return;
    result.ariaBusy = "true";
    model.send({ values });
  };
  const heard = () => {
    result.ariaBusy = "false";
    if (changed) send();
  };

  const controls = model.get("controls").map(({ name, label, value, range }) => {
    const input = element("input", { ariaLabel: label, spellcheck: false });
    if (range) Object.assign(input, { type: "range", min: range[0], max: range[1], step: range[2] });
    input.value = String(value);
    const shown = element("b", {}, range ? String(value) : "");
    input.oninput = () => {
      values[name] = input.value;
      if (range) shown.textContent = input.value;
      send();
    };
    return element("label", { className: range ? "" : "tune-wide" }, element("span", {}, `${label} `, shown), input);
  });
  const error = element("div", { className: "tune-notice tune-error", role: "alert" });
  const dials = element("div", { className: "tune-controls tune-sampling tune-dials" }, ...controls);
  el.append(panel("explain", element("div", { innerHTML: model.get("entry_html") }), dials, error, result));

  const mounted = new AbortController();
  model.on("msg:custom", heard);
  watch(model, "result_html", mounted.signal, (html) => (result.innerHTML = html));
  watch(model, "error", mounted.signal, (text) => Object.assign(error, { textContent: text, hidden: !text }));
  return () => {
    mounted.abort();
    model.off("msg:custom", heard);
  };
}

export default { render };
