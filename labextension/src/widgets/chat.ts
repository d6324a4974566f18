import { Attachments } from "../attachments";
import { connected, listen } from "../connection";
import { element, labelled, panel, setHtml, watch } from "../dom";
import { GoldenEditor } from "../golden-editor";
import { poll } from "../polling";

interface Setup {
  header_html: string;
  sides: { name: string; label: string }[];
  controls: { name: string; label: string; help: string }[];
  trained_system: string;
  golden: string;
  sees: boolean;
}

/** What the user has set and typed. The kernel keeps it, so that it outlasts a reload. */
interface Draft {
  sides: string[];
  settings: Record<string, string>;
  text: string;
}

type State = { setup: Setup; draft: Draft; transcript_html: string; busy: boolean; message: string; error: string };

const POLL_MS = 60;
const TYPING_MS = 300;

function settingsOf({ controls, trained_system }: Setup, values: Draft["settings"]) {
  const placeholder = trained_system ? `As in training: ${trained_system}` : "The model's own";
  const prompt = element("textarea", { name: "system", rows: 2, value: values.system ?? "", placeholder });
  const numbers = controls.map(({ name, help }) =>
    element("input", { name, title: help, inputMode: "decimal", value: values[name] ?? "" }),
  );
  const fields = numbers.map((input, index) => labelled(controls[index]!.label, input));
  const grid = element("div", { className: "tune-controls tune-sampling" }, labelled("System prompt", prompt), ...fields);
  return {
    root: element("details", { className: "tune-fold" }, element("summary", {}, "System prompt and sampling"), grid),
    values: () => Object.fromEntries([prompt, ...numbers].map(({ name, value }) => [name, value])),
  };
}

export default connected<State>(({ model, el, signal }) => {
  const [setup, saved] = [model.get("setup"), model.get("draft")];
  const settings = settingsOf(setup, saved.settings);
  const sides = setup.sides.map(({ name }) => element("input", { type: "checkbox", name, checked: saved.sides.includes(name) }));
  const chips = sides.map((box, index) =>
    element("label", { className: "tune-chip", title: setup.sides[index]!.label }, box, box.name),
  );

  const draft = (): Draft => ({
    sides: sides.filter(({ checked }) => checked).map(({ name }) => name),
    settings: settings.values(),
    text: box.value,
  });
  let typing = 0;
  const keepDraft = () => {
    clearTimeout(typing);
    if (signal.aborted) return;
    model.set("draft", draft());
    model.save_changes();
  };
  // A message stays in view from when it leaves the box until the kernel has it, however long a cell keeps it waiting.
  const pending = element("div", { className: "tune-question tune-text tune-pending", hidden: true });
  const ask = () => {
    if (model.get("busy") || !pending.hidden || !(box.value.trim() || attached.count) || signal.aborted) return;
    model.send({ type: "ask", request_id: "ask", ...draft(), images: attached.take() });
    Object.assign(pending, { textContent: box.value, hidden: false });
    box.value = "";
    keepDraft();
    transcript.scrollTop = transcript.scrollHeight;
  };
  const giveBack = (text: string) => {
    box.value = box.value ? `${text}\n${box.value}` : text;
    attached.giveBack();
    keepDraft();
  };
  const box = element("textarea", {
    rows: 2,
    placeholder: "Message. Enter sends it; Shift+Enter adds a line.",
    ariaLabel: "Message",
    value: saved.text,
    onkeydown: (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      ask();
    },
  });
  const attached = new Attachments((text) => Object.assign(error, { textContent: text, hidden: !text }));
  if (setup.sees) attached.takeFrom(box);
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
      pending,
      editor.root,
      error,
      message,
      attached.root,
      element("div", { className: "tune-controls tune-composer" }, box),
      element("div", { className: "tune-controls" }, chooser, ...(setup.sees ? attached.controls : []), reset, send),
      settings.root,
    ),
  );

  el.addEventListener("change", keepDraft);
  el.addEventListener("input", () => {
    clearTimeout(typing);
    typing = setTimeout(keepDraft, TYPING_MS);
  });
  listen<{ type: string; text: string; request_id?: string }>(model, signal, ({ type, text, request_id }) => {
    if (type === "saved") editor.close();
    if (type === "unanswered") giveBack(text);
    if (request_id === "ask") pending.hidden = true;
  });
  signal.addEventListener("abort", () => {
    if (!pending.hidden) giveBack(pending.textContent ?? "");
    pending.hidden = true;
  });
  poll(model, signal, { interval: () => (model.get("busy") ? POLL_MS : null) });
  watch(model, "transcript_html", signal, (html) => {
    const atEnd = transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight < 40;
    setHtml(transcript, html);
    transcript.hidden = !html.trim();
    if (atEnd) transcript.scrollTop = transcript.scrollHeight;
  });
  watch(model, "busy", signal, (busy) => {
    send.textContent = busy ? "Stop" : "Send";
    send.className = busy ? "tune-danger" : "tune-primary";
    transcript.ariaBusy = String(busy); // A screen reader then waits for the whole answer.
  });
  watch(model, "message", signal, (text) => (message.textContent = text));
  watch(model, "error", signal, (text) => Object.assign(error, { textContent: text, hidden: !text }));
});
