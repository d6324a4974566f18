/*! Includes uPlot, (c) Leon Sorokin, MIT licence: https://github.com/leeoniya/uPlot */
import uPlot from "uplot";
import "uplot/dist/uPlot.min.css";
import { element } from "./dom";
import { extremes, type Range, smoothed } from "./series";

export type Point = [step: number, value: number];

export interface Drawing {
  steps: number[];
  values: number[];
  validation: Point[];
  range: Range;
  smoothing: number;
  log: boolean;
}

const [GREY, BLUE, ORANGE] = ["#8a8f98", "#4f7df3", "#e8833a"];
const WHOLE_STEPS = [1, 10, 100, 1e3, 1e4, 1e5, 1e6].flatMap((power) => [power, 2 * power, 5 * power]);
const [RAW, SMOOTH, VALIDATION] = [1, 2, 3];
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 4 });

function short(value: number, digits = 4): string {
  if (value !== 0 && Math.abs(value) < 0.001) return Number(value.toPrecision(digits - 1)).toExponential();
  const rounded = Number(value.toPrecision(digits));
  return Math.abs(rounded) >= 1000 ? compact.format(rounded) : String(rounded);
}

/** One series by step. Charts of the same `group` share their cursor. */
export class StepChart {
  readonly root: HTMLElement;
  private readonly area = element("div", { className: "tune-chart", role: "img" });
  private readonly reading = element("b");
  private readonly tip = element("div", { className: "tune-tip", hidden: true });
  private readonly resizing = new ResizeObserver(() => this.plot?.setSize(this.size()));
  private plot?: uPlot;
  private drawing?: Drawing;

  constructor(
    private readonly title: string,
    private readonly large: boolean,
    private readonly group: string,
    private readonly onZoom: (range: Range | null) => void,
  ) {
    const caption = element("div", { className: "tune-caption" }, element("span", {}, title), this.reading);
    this.root = element("div", { className: large ? "" : "tune-card" }, ...(large ? [] : [caption]), this.area);
    this.area.ondblclick = () => onZoom(null);
    if (large) {
      this.area.tabIndex = 0;
      this.area.onkeydown = (event) => this.onKey(event);
      this.area.onblur = () => this.plot?.setCursor({ left: -10, top: -10 });
    }
    this.resizing.observe(this.area);
  }

  draw(drawing: Drawing): void {
    if (drawing.log !== this.drawing?.log) {
      this.plot?.destroy(); // uPlot cannot change the kind of a scale.
      this.plot = undefined;
    }
    this.drawing = drawing;
    this.area.dataset.points = String(drawing.steps.length);
    this.area.dataset.scale = drawing.log ? "log" : "linear";
    const data = this.data(drawing);
    if (this.plot) this.plot.setData(data);
    else this.plot = new uPlot(this.options(drawing.log), data, this.area);
    const latest = this.latest();
    this.area.ariaLabel = `${this.title} by step${latest == null ? "" : `, now ${short(latest)}`}`;
    this.read();
  }

  destroy(): void {
    this.resizing.disconnect();
    this.plot?.destroy();
    this.root.remove();
  }

  /** uPlot wants one x column for all series. A gap is `undefined`, which it draws across. */
  private data({ steps, values, validation, range, smoothing, log }: Drawing): uPlot.AlignedData {
    const smooth = smoothed(values, smoothing);
    const indices = extremes(steps, values, range, this.large ? 400 : 100);
    const series = [
      new Map(indices.map((index) => [steps[index]!, values[index]!])),
      new Map(indices.map((index) => [steps[index]!, smooth[index]!])),
      new Map(validation),
    ];
    const xs = [...new Set(series.flatMap((points) => [...points.keys()]))].sort((a, b) => a - b);
    const drawable = (value?: number) => (log && value !== undefined && value <= 0 ? undefined : value);
    return [xs, ...series.map((points) => xs.map((step) => drawable(points.get(step))))];
  }

  private latest(): number | null | undefined {
    return [...(this.plot?.data[SMOOTH] ?? [])].filter((value) => value != null).at(-1);
  }

  /** Put the values under the cursor, or else the latest one, into words. */
  private read(): void {
    const plot = this.plot;
    if (!plot) return;
    const index = plot.cursor.idx ?? null;
    const at = (series: number) => (index === null ? null : plot.data[series]?.[index]);
    const value = index === null ? this.latest() : at(RAW);
    this.reading.textContent = value == null ? "–" : short(value, 3);
    this.tip.hidden = index === null || !this.large;
    const step = at(0);
    if (this.tip.hidden || step == null) return;
    const held = this.drawing?.validation.filter(([when]) => when <= step).at(-1);
    const line = (kind: string, label: string, number?: number | null) =>
      number == null ? [] : [element("div", { className: `tune-key tune-${kind}` }, label, element("b", {}, short(number)))];
    this.tip.replaceChildren(
      element("b", {}, `Step ${step.toLocaleString("en")}`),
      ...line("training", "training", at(RAW)),
      ...line("training", "smoothed", this.drawing?.smoothing ? at(SMOOTH) : null),
      ...line("validation", held && held[0] !== step ? `validation at ${held[0].toLocaleString("en")}` : "validation", held?.[1]),
    );
    const left = plot.cursor.left ?? 0;
    this.tip.style.left = `${left}px`;
    this.tip.style.translate = left > plot.over.clientWidth / 2 ? "calc(-100% - 12px)" : "12px";
  }

  private onKey(event: KeyboardEvent): void {
    const direction = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    const xs = this.plot?.data[0];
    if (!direction || !this.plot || !xs?.length) return;
    event.preventDefault();
    const index = (this.plot.cursor.idx ?? xs.length) + direction * Math.ceil(xs.length / 100);
    const step = xs[Math.min(Math.max(index, 0), xs.length - 1)]!;
    this.plot.setCursor({ left: this.plot.valToPos(step, "x"), top: 10 });
  }

  private size() {
    return { width: this.area.clientWidth || 300, height: this.large ? 230 : 84 };
  }

  private options(log: boolean): uPlot.Options {
    const font = `${this.large ? 11 : 10}px ${getComputedStyle(this.area).fontFamily || "sans-serif"}`;
    const values: uPlot.Axis.Values = (_plot, splits) => splits.map((split) => (split == null ? "" : short(split)));
    const axis = { stroke: GREY, font, values, gap: 3, ticks: { show: false }, grid: { stroke: `${GREY}2b`, width: 1 } };
    const fromZero: uPlot.Range.Function = (_plot, lowest, highest) => [
      Math.min(0, lowest * 1.05),
      Math.max(0, highest * 1.08) || (lowest < 0 ? 0 : 1),
    ];
    const few: uPlot.Series.Points.Show = (plot) => plot.data[0].length < 3;
    const series: uPlot.Series[] = [{}];
    series[RAW] = { stroke: `${BLUE}47`, width: 1, points: { show: false } };
    series[SMOOTH] = { stroke: BLUE, width: this.large ? 2 : 1.5, points: { show: few, fill: BLUE } };
    series[VALIDATION] = { stroke: ORANGE, width: this.large ? 2 : 1.5, points: { show: true, size: this.large ? 7 : 4, fill: ORANGE } };
    return {
      ...this.size(),
      padding: [8, 14, 0, 0],
      legend: { show: false },
      series,
      scales: {
        x: { time: false, range: () => this.drawing?.range ?? [0, 1] },
        y: log ? { distr: 3, range: (_plot, lowest, highest) => uPlot.rangeLog(lowest || 0.1, highest || 1, 10, false) } : { range: fromZero },
      },
      axes: [
        { ...axis, incrs: WHOLE_STEPS, size: this.large ? 24 : 16, space: this.large ? 70 : 45, grid: { show: false } },
        { ...axis, size: this.large ? 42 : 36, space: this.large ? 36 : 20 },
      ],
      cursor: {
        y: false,
        drag: { x: true, y: false, setScale: false, dist: 6 },
        sync: { key: this.group, filters: { pub: (type) => type === "mousemove" || type === "mouseleave" } },
      },
      hooks: {
        init: [(plot) => plot.over.append(this.tip)],
        setCursor: [() => this.read()],
        setSelect: [
          (plot) => {
            const { left, width } = plot.select;
            if (width < 6) return;
            plot.setSelect({ left: 0, width: 0, top: 0, height: 0 }, false);
            this.onZoom([Math.floor(plot.posToVal(left, "x")), Math.ceil(plot.posToVal(left + width, "x"))]);
          },
        ],
      },
    };
  }
}
