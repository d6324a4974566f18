import type { AnyModel } from "@anywidget/types";

const TICK_MS = 50;
const PATIENCE_MS = 3000;
const GIVEN_UP_MS = 30_000;

interface Polling {
  /** How long to wait between requests, or null while there is nothing to ask. */
  interval: () => number | null;
  request?: () => object;
  /** Told whether the kernel answers now, and so whether a click would reach it. */
  onReachable?: (reachable: boolean) => void;
}

/**
 * Ask the kernel for news. On Colab, only an update that answers a request reaches the page after a cell has ended.
 * One request waits at a time, so none pile up behind a busy cell.
 */
export function poll(model: Pick<AnyModel, "on" | "off" | "send">, signal: AbortSignal, polling: Polling): void {
  let askedAt: number | null = null;
  let answeredAt = -Infinity;
  const onMessage = (message: { type?: string }) => {
    if (message.type !== "heard") return;
    askedAt = null;
    answeredAt = performance.now();
    polling.onReachable?.(true);
  };
  const timer = setInterval(() => {
    const now = performance.now();
    if (askedAt !== null && now - askedAt > PATIENCE_MS) polling.onReachable?.(false);
    const interval = polling.interval();
    if (interval === null || (askedAt === null ? now - answeredAt < interval : now - askedAt < GIVEN_UP_MS)) return;
    askedAt = now;
    model.send({ type: "poll", ...polling.request?.() });
  }, TICK_MS);
  model.on("msg:custom", onMessage);
  signal.addEventListener("abort", () => {
    clearInterval(timer);
    model.off("msg:custom", onMessage);
  });
}
