import type { RenderProps } from "@anywidget/types";
import { element, labelled, panel, setHtml, watch } from "../dom";
import { GoldenEditor } from "../golden-editor";
import { poll } from "../polling";

interface Setup {
  header_html: string;
  sides: { name: string; label: string; on: boolean }[];
  controls: { name: string; label: string; help: string; value: number | null }[];
  system: string;
  trained_system: string;
  golden: string;
}

type State = { setup: Setup; transcript_html: string; busy: boolean; message: string; error: string };

const POLL_MS = 60;

function settingsOf({ controls, system, trained_system }: Setup) {
  const placeholder = trained_system ? `As in training: ${trained_system}` : "The model's own";
  const prompt = element("textarea", { name: "system", rows: 2, value: system, placeholder });
  const numbers = controls.map(({ name, help, value }) =>
    element("input", { name, title: help, inputMode: "decimal", value: String(value ?? "") }),
  );
  const fields = numbers.map((input, index) => labelled(controls[index]!.label, input));
  const grid = element("div", { className: "tune-controls tune-sampling" }, labelled("System prompt", prompt), ...fields);
  return {
    root: element("details", { className: "tune-fold" }, element("summary", {}, "System prompt and sampling"), grid),
    values: () => Object.fromEntries([prompt, ...numbers].map(({ name, value }) => [name, value])),
  };
}

function render({ model, el }: RenderProps<State>) {
  const setup = model.get("setup");
  const settings = settingsOf(setup);
  const sides = setup.sides.map(({ name, on }) => element("input", { type: "checkbox", name, checked: on }));
  const chips = sides.map((box, index) =>
    element("label", { className: "tune-chip", title: setup.sides[index]!.label }, box, box.name),
  );

  let asked = "";
  const ask = () => {
    if (model.get("busy") || !box.value.trim()) return;
    const chosen = sides.filter(({ checked }) => checked).map(({ name }) => name);
    model.send({ type: "ask", text: box.value, sides: chosen, settings: settings.values() });
    [asked, box.value] = [box.value, ""];
    transcript.scrollTop = transcript.scrollHeight;
  };
  const box = element("textarea", {
    rows: 2,
    placeholder: "Message. Enter sends it; Shift+Enter adds a line.",
    ariaLabel: "Message",
    onkeydown: (event) => {
      event.stopPropagation();
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      ask();
    },
  });
  // One button for both, so that a keyboard user's focus stays on it.
  const send = element("button", { onclick: () => (model.get("busy") ? model.send({ type: "stop" }) : ask()) });
  const reset = element("button", { onclick: () => model.send({ type: "reset" }) }, "Start over");
  const editor = new GoldenEditor(setup.golden, (request) => model.send(request), () => box.focus());
  const transcript = element("div", { className: "tune-transcript", role: "log", ariaLabel: "Conversation", tabIndex: 0 });
  transcript.onclick = ({ target }) => {
    if (target instanceof HTMLButtonElement) editor.open(target.dataset);
  };
  const message = element("div", { className: "tune-muted tune-small", role: "status" });
  const error = element("div", { className: "tune-notice", role: "alert" });
  const chooser = element("div", { className: "tune-chips", role: "group", ariaLabel: "Who answers" }, ...(sides.length > 1 ? chips : []));
  el.append(
    panel(
      "chat",
      element("div", { innerHTML: setup.header_html }),
      transcript,
      editor.root,
      error,
      message,
      element("div", { className: "tune-controls tune-composer" }, box),
      element("div", { className: "tune-controls" }, chooser, reset, send),
      settings.root,
    ),
  );

  const mounted = new AbortController();
  const onMessage = ({ type }: { type: string }) => {
    if (type === "saved") editor.close();
    if (type === "unanswered") box.value ||= asked;
  };
  model.on("msg:custom", onMessage);
  poll(model, mounted.signal, { interval: () => (model.get("busy") ? POLL_MS : null) });
  watch(model, "transcript_html", mounted.signal, (html) => {
    const atEnd = transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight < 40;
    setHtml(transcript, html);
    transcript.hidden = !html.trim();
    if (atEnd) transcript.scrollTop = transcript.scrollHeight;
  });
  watch(model, "busy", mounted.signal, (busy) => {
    send.textContent = busy ? "Stop" : "Send";
    send.className = busy ? "tune-danger" : "tune-primary";
    transcript.ariaBusy = String(busy); // A screen reader then waits for the whole answer.
  });
  watch(model, "message", mounted.signal, (text) => (message.textContent = text));
  watch(model, "error", mounted.signal, (text) => Object.assign(error, { textContent: text, hidden: !text }));
  return () => {
    mounted.abort();
    model.off("msg:custom", onMessage);
  };
}

export default { render };
