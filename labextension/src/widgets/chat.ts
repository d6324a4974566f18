import type { RenderProps } from "@anywidget/types";
import { element, panel, watch } from "../dom";

type State = { transcript_html: string; busy: boolean };

function render({ model, el }: RenderProps<State>) {
  const ask = () => {
    if (model.get("busy") || !message.value.trim()) return;
    model.send({ type: "ask", text: message.value });
    message.value = "";
  };
  const message = element("textarea", {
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
  const send = element("button", { onclick: ask }, "Send");
  const reset = element("button", { onclick: () => model.send({ type: "reset" }) }, "Start over");
  const transcript = element("div", { className: "tune-transcript", role: "log" });
  el.append(panel("chat", transcript, element("div", { className: "tune-controls" }, message, send, reset)));

  const mounted = new AbortController();
  watch(model, "transcript_html", mounted.signal, (html) => {
    transcript.innerHTML = html; // Escaped by the kernel's template.
    transcript.scrollTop = transcript.scrollHeight;
  });
  watch(model, "busy", mounted.signal, (busy) => (send.disabled = reset.disabled = busy));
  return () => mounted.abort();
}

export default { render };
