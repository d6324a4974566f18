/*! Includes uPlot, (c) Leon Sorokin, MIT licence: https://github.com/leeoniya/uPlot */
import uPlot from "uplot";
import "uplot/dist/uPlot.min.css";

export interface Line {
  label: string;
  colour: string;
  points: [step: number, value: number][];
}

const HEIGHT = 190;
const GREY = "#8a8f98";

/** Several runs' values by step. The runs need not have points at the same steps. */
export class OverlayChart {
  private plot?: uPlot;
  private readonly resizing = new ResizeObserver(() => this.plot?.setSize(this.size()));

  constructor(
    private readonly container: HTMLElement,
    private readonly title: string,
    private readonly marked: boolean,
  ) {
    this.resizing.observe(container);
  }

  draw(all: Line[], logarithmic: boolean): void {
    const lines = all
      .map((line) => ({ ...line, points: line.points.filter(([, value]) => value > 0 || !logarithmic) }))
      .filter((line) => line.points.length > 0);
    this.plot?.destroy();
    this.plot = undefined;
    this.container.hidden = lines.length === 0;
    this.container.dataset.lines = String(lines.length);
    if (lines.length === 0) return;
    const tables = lines.map(({ points }): uPlot.AlignedData => [points.map(([step]) => step), points.map(([, value]) => value)]);
    this.plot = new uPlot(this.options(lines, logarithmic), uPlot.join(tables), this.container);
  }

  destroy(): void {
    this.resizing.disconnect();
    this.plot?.destroy();
  }

  private size() {
    return { width: this.container.clientWidth || 300, height: HEIGHT };
  }

  private options(lines: Line[], logarithmic: boolean): uPlot.Options {
    const axis = { stroke: GREY, grid: { stroke: `${GREY}33`, width: 1 }, ticks: { show: false } };
    const series = lines.map(({ label, colour, points }): uPlot.Series => ({
      label,
      stroke: colour,
      width: 1.5,
      spanGaps: true,
      points: { show: this.marked || points.length < 3, size: 5, fill: colour },
      // The run's latest point at or before the cursor; away from the chart, its last.
      value: (plot, _value, _series, index) => {
        const step = index === null ? Infinity : (plot.data[0][index] ?? 0);
        return points.filter(([at]) => at <= step).at(-1)?.[1].toFixed(3) ?? "–";
      },
    }));
    return {
      ...this.size(),
      title: this.title,
      scales: { x: { time: false, range: (_plot, _first, last) => [0, last || 1] }, y: { distr: logarithmic ? 3 : 1 } },
      axes: [
        { ...axis, size: 28, incrs: [1, 10, 100, 1e3, 1e4, 1e5].flatMap((power) => [power, 2 * power, 5 * power]) },
        { ...axis, size: 44 },
      ],
      cursor: { y: false, drag: { x: false, y: false } },
      legend: { markers: { width: 0, fill: (_plot, index) => lines[index - 1]?.colour ?? "none" } },
      series: [{ label: "step", value: (_plot, step) => step?.toLocaleString("en") ?? "last" }, ...series],
    };
  }
}
