/*! Includes uPlot, (c) Leon Sorokin, MIT licence: https://github.com/leeoniya/uPlot */
import uPlot from "uplot";
import "uplot/dist/uPlot.min.css";

type Point = [step: number, loss: number | null];

export interface Curve {
  train?: Point[];
  validation?: Point[];
  last_step?: number;
}

const HEIGHT = 220;
const GREY = "#8a8f98";

/** uPlot wants one x column for all series. A gap is `undefined`, which it draws across. */
function columns({ train = [], validation = [] }: Curve): uPlot.AlignedData {
  const series = [new Map(train), new Map(validation)];
  const steps = [...new Set(series.flatMap((points) => [...points.keys()]))].sort((a, b) => a - b);
  return [steps, ...series.map((points) => steps.map((step) => points.get(step)))];
}

export class LossChart {
  private plot?: uPlot;
  private lastStep = 1;
  private readonly resizing = new ResizeObserver(() => this.plot?.setSize(this.size()));

  constructor(private readonly container: HTMLElement) {
    this.resizing.observe(container);
  }

  draw(curve: Curve): void {
    if (!curve.train) return;
    this.lastStep = curve.last_step ?? 1;
    this.container.dataset.points = String(curve.train.length);
    if (this.plot) this.plot.setData(columns(curve));
    else this.plot = new uPlot(this.options(), columns(curve), this.container);
  }

  destroy(): void {
    this.resizing.disconnect();
    this.plot?.destroy();
  }

  private size() {
    return { width: this.container.clientWidth || 600, height: HEIGHT };
  }

  private options(): uPlot.Options {
    const axis = { stroke: GREY, grid: { stroke: `${GREY}33`, width: 1 }, ticks: { show: false } };
    const wholeSteps = [1, 10, 100, 1e3, 1e4, 1e5].flatMap((power) => [power, 2 * power, 5 * power]);
    // Away from the cursor, the legend shows each series' latest value.
    const value: uPlot.Series.Value = (plot, hovered, series, index) => {
      const shown = index === null ? [...(plot.data[series] ?? [])].filter((loss) => loss != null).at(-1) : hovered;
      return shown == null ? "–" : shown.toFixed(series === 0 ? 0 : 3);
    };
    return {
      ...this.size(),
      scales: {
        x: { time: false, range: () => [0, this.lastStep] },
        y: { range: (_plot, _lowest, highest) => [0, (highest || 1) * 1.05] },
      },
      axes: [
        { ...axis, incrs: wholeSteps, size: 28 },
        { ...axis, size: 44 },
      ],
      cursor: { y: false, drag: { x: false, y: false } },
      series: [
        { label: "step", value },
        { label: "training loss", value, stroke: "#4f7df3", width: 1.5, points: { show: false } },
        { label: "validation loss", value, stroke: "#e8833a", width: 2, points: { show: true, size: 6, fill: "#e8833a" } },
      ],
    };
  }
}
