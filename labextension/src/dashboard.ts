import { element, labelled } from "./dom";
import type { Columns, Range } from "./series";
import { type Point, StepChart } from "./step-chart";

export interface Run {
  columns: Columns;
  validation: Record<string, Point[]>;
  lead: string;
  lastStep: number;
}

const EXACT = ["Learning rate", "Memory, GB"]; // Not noisy, so never smoothed.

/** One large chart with its controls, and a small one for every other series. */
export class Dashboard {
  readonly root: HTMLElement;
  private readonly charts = new Map<string, StepChart>();
  private readonly group = String(Math.random());
  private readonly title = element("b");
  private readonly validationKey = element("span", { className: "tune-key tune-validation" }, "validation");
  private readonly smoothing = element("input", { type: "range", min: "0", max: "1", step: "0.05", value: "0.5" });
  private readonly log = element("input", { type: "checkbox" });
  private readonly unzoom = element("button", { hidden: true, onclick: () => this.zoomTo(null) }, "Show all");
  private readonly large = element("div");
  private readonly small = element("div", { className: "tune-cards" });
  private zoom: Range | null = null;
  private frame = 0;

  constructor(private readonly read: () => Run) {
    this.smoothing.oninput = this.log.onchange = () => this.redraw();
    const key = element("span", { className: "tune-key tune-training" }, "training");
    const legend = element("div", { className: "tune-keys" }, this.title, key, this.validationKey);
    const controls = [this.unzoom, labelled("Smoothing", this.smoothing), labelled("Log scale", this.log)];
    const toolbar = element("div", { className: "tune-controls tune-toolbar" }, legend, ...controls);
    this.root = element("div", { hidden: true }, toolbar, this.large, this.small);
  }

  /** Draws once a frame at most, and not at all in a hidden tab. */
  redraw(): void {
    this.frame ||= requestAnimationFrame(() => {
      this.frame = 0;
      this.draw(this.read());
    });
  }

  destroy(): void {
    cancelAnimationFrame(this.frame);
    for (const chart of this.charts.values()) chart.destroy();
  }

  private zoomTo(range: Range | null): void {
    this.zoom = range;
    this.unzoom.hidden = range === null;
    this.redraw();
  }

  private draw({ columns, validation, lead, lastStep }: Run): void {
    const steps = columns.get("Step") ?? [];
    this.root.hidden = steps.length === 0;
    if (!columns.has(lead)) lead = "Loss";
    this.title.textContent = lead;
    this.validationKey.hidden = !validation[lead];
    // Early in a long run, a chart of the whole plan would show nothing.
    const latest = steps.at(-1) ?? 1;
    const range = this.zoom ?? [0, Math.min(Math.max(lastStep, latest), Math.max(50, 2 ** Math.ceil(Math.log2(latest * 1.05))))];
    for (const [title, values] of columns) {
      if (title === "Step" || !values.some(Number.isFinite)) continue;
      const chart = this.charts.get(title) ?? this.addChart(title, title === lead);
      const smoothing = EXACT.includes(title) ? 0 : this.smoothing.valueAsNumber;
      const log = title === lead && this.log.checked;
      chart.draw({ steps, values, validation: validation[title] ?? [], range, smoothing, log });
    }
  }

  private addChart(title: string, large: boolean): StepChart {
    const chart = new StepChart(title, large, this.group, (range) => this.zoomTo(range));
    (large ? this.large : this.small).append(chart.root);
    this.charts.set(title, chart);
    return chart;
  }
}
