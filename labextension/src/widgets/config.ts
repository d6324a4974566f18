import type { RenderProps } from "@anywidget/types";
import { element, panel, setHtml, watch } from "../dom";
import { type Field, formField, type Suggestion } from "../form-field";
import { poll } from "../polling";
import { upload } from "../upload";

interface Setup {
  header_html: string;
  sections: { title: string; fields: Field[] }[];
  suggestions: Record<string, Suggestion[]>;
  placeholders: Record<string, string>;
}

type State = {
  setup: Setup;
  values: Record<string, string>;
  unused: string[];
  command: string;
  forecast_html: string;
  error: string;
  busy: boolean;
  can_start: boolean;
};

const POLL_MS = 300;
const TYPING_MS = 250;
// A change to these reads files or asks the hub, so it waits until the field is left.
const COSTLY = ["data", "columns", "system", "model", "teacher", "max_length"];

function render({ model, el }: RenderProps<State>) {
  const setup = model.get("setup");
  const fields = new Map<string, ReturnType<typeof formField>>();
  const send = (type: string) =>
    model.send({ type, values: Object.fromEntries([...fields].map(([name, { input }]) => [name, input.value])) });

  let typing = 0;
  const sections = setup.sections.map(({ title, fields: described }) => {
    const roots = described.map((field) => {
      const { name } = field;
      const made = formField(field, model.get("values")[name], setup.placeholders[name], setup.suggestions[name]);
      made.input.onchange = () => send("change");
      made.input.oninput = () => {
        clearTimeout(typing);
        if (!COSTLY.includes(name)) typing = setTimeout(() => send("change"), TYPING_MS);
      };
      fields.set(name, made);
      return made.root;
    });
    return element("div", { className: "tune-fields", role: "group", ariaLabel: title }, ...roots);
  });

  const data = fields.get("data")!;
  const picker = element("input", { type: "file", hidden: true });
  const uploadButton = element("button", { onclick: () => picker.click() }, "Upload");
  picker.onchange = async () => {
    const file = picker.files?.[0];
    if (!file) return;
    uploadButton.disabled = true;
    try {
      const path = await upload(model, file, (share) => (uploadButton.textContent = `${Math.round(100 * share)}%`));
      if (path === null) return;
      data.input.value = path;
      send("change");
    } finally {
      Object.assign(uploadButton, { disabled: false, textContent: "Upload" });
      picker.value = "";
    }
  };
  data.row.append(picker, uploadButton);

  const forecast = element("div", { className: "tune-forecast", role: "status" });
  const command = element("div", { className: "tune-code", role: "region", ariaLabel: "The train cell", tabIndex: 0 });
  const copy = element("button", { onblur: () => (copy.textContent = "Copy the cell") }, "Copy the cell");
  copy.onclick = () => {
    getSelection()?.selectAllChildren(command);
    // Unlike navigator.clipboard, this also works in Colab's frames and over plain HTTP.
    copy.textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl+C";
  };
  const start = element("button", { className: "tune-primary", onclick: () => send("start") }, "Start training");
  const note = element("span", { className: "tune-muted" }, "The cell does the same, with no clicks.");
  const error = element("div", { className: "tune-notice tune-error", role: "alert" });
  const actions = element("div", { className: "tune-controls tune-actions" }, start, copy, note);
  el.append(panel("config", element("div", { innerHTML: setup.header_html }), ...sections, forecast, command, error, actions));

  const mounted = new AbortController();
  poll(model, mounted.signal, { interval: () => (model.get("busy") ? POLL_MS : null) });
  watch(model, "forecast_html", mounted.signal, (html) => setHtml(forecast, html));
  watch(model, "command", mounted.signal, (text) => (command.textContent = text));
  watch(model, "can_start", mounted.signal, (can) => (start.disabled = !can));
  watch(model, "error", mounted.signal, (text) => Object.assign(error, { textContent: text, hidden: !text }));
  watch(model, "unused", mounted.signal, (unused) => {
    for (const [name, { root }] of fields) root.hidden = unused.includes(name);
  });
  return () => {
    mounted.abort();
    clearTimeout(typing);
  };
}

export default { render };
