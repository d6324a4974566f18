import { element } from "./dom";

export interface Field {
  name: string;
  label: string;
  help: string;
  tooltip: string;
  choices: string[];
  default: string;
}

export type Suggestion = [value: string, note: string];
export type Input = HTMLInputElement | HTMLSelectElement | HTMLTextAreaElement;

function inputFor({ name, choices, default: usual }: Field, placeholder = usual || "auto"): Input {
  if (choices.length > 0) {
    return element("select", {}, ...choices.map((value) => element("option", { value, selected: value === usual }, value)));
  }
  if (name === "system") return element("textarea", { rows: 1, placeholder });
  return element("input", { placeholder, spellcheck: false, autocomplete: "off" });
}

/** A label, its input and its explanation. Suggestions are in a menu beside it, so that all stay in view. */
export function formField(field: Field, value = "", placeholder?: string, suggestions: Suggestion[] = []) {
  const input = inputFor(field, placeholder);
  input.id = `tune-${Math.random().toString(36).slice(2)}`;
  if (value) input.value = value;
  const help = element("div", { id: `${input.id}-help`, className: "tune-muted tune-small" }, field.help);
  input.setAttribute("aria-describedby", help.id);
  const row = element("div", { className: "tune-controls" }, input);
  if (suggestions.length > 0) {
    const options = suggestions.map(([value, note]) => element("option", { value }, note ? `${value} (${note})` : value));
    const menu = element("select", { className: "tune-menu", ariaLabel: `Choose the ${field.name}` }, element("option", { value: "" }, "Choose…"), ...options);
    menu.onchange = () => {
      if (!menu.value) return;
      input.value = menu.value;
      input.dispatchEvent(new Event("change"));
    };
    menu.onblur = () => (menu.value = "");
    row.append(menu);
  }
  const root = element("div", {}, element("label", { htmlFor: input.id, title: field.tooltip }, field.label), row, help);
  root.dataset.field = field.name;
  return { root, row, input };
}
