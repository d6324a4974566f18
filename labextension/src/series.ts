/** A run's numbers in the browser: gathered from batches, smoothed, and thinned to what a chart can show. */

/** The steps from index `start` on, as 32-bit floats, one series after another. The first series is the step. */
export interface Batch {
  start?: number;
  titles?: string[];
  values?: DataView;
}

export type Columns = Map<string, number[]>;
export type Range = [from: number, to: number];

export function unpack({ titles = [], values }: Batch): Columns {
  if (!values) return new Map();
  const length = values.byteLength / 4 / titles.length;
  const column = (place: number) =>
    Array.from({ length }, (_, row) => values.getFloat32(4 * (place * length + row), true));
  return new Map(titles.map((title, place) => [title, column(place)]));
}

/** Keep the first `kept` rows of `into`, and add the rows of `more`. */
function splice(into: Columns, kept: number, more: Columns): void {
  const added = more.get("Step")?.length ?? 0;
  for (const title of more.keys()) if (!into.has(title)) into.set(title, new Array(kept).fill(NaN));
  for (const [title, values] of into) {
    const source = more.get(title);
    values.length = kept;
    for (let row = 0; row < added; row++) values.push(source?.[row] ?? NaN);
  }
}

export class Steps {
  private start = 0;
  private readonly exact: Columns = new Map();
  outline: Columns = new Map();

  /** How many steps are here from the first on, with none missing. */
  get have(): number {
    return this.whole ? this.length : 0;
  }

  get whole(): boolean {
    return this.start === 0;
  }

  private get length(): number {
    return this.exact.get("Step")?.length ?? 0;
  }

  add(batch: Batch): void {
    if (batch.start === undefined) return;
    if (batch.start < this.start || batch.start > this.start + this.length) this.start = batch.start;
    splice(this.exact, batch.start - this.start, unpack(batch));
  }

  /** Every step that is here, after the outline of those that were missed. */
  columns(): Columns {
    if (this.whole) return this.exact;
    const first = this.exact.get("Step")?.[0] ?? Infinity;
    const joined: Columns = new Map([...this.outline].map(([title, values]) => [title, [...values]]));
    splice(joined, joined.get("Step")?.filter((step) => step < first).length ?? 0, this.exact);
    return joined;
  }
}

/** A moving average without a bias towards zero. `amount`, from 0 to 1, means as much on a long run as on a short. */
export function smoothed(values: number[], amount: number): Float32Array {
  const keep = 1 - Math.max(values.length / 4, 2) ** -amount;
  const result = new Float32Array(values.length);
  for (let index = 0, sum = 0, weight = 0; index < values.length; index++) {
    const value = values[index]!;
    if (Number.isFinite(value)) {
      sum = sum * keep + value;
      weight = weight * keep + 1;
    }
    result[index] = sum / weight;
  }
  return result;
}

/** The indices to draw: the lowest and the highest point of each stretch, so that no spike is lost. */
export function extremes(steps: number[], values: number[], [from, to]: Range, stretches: number): number[] {
  const first = Math.max(steps.findIndex((step) => step >= from) - 1, 0);
  let end = steps.length;
  while (end > first + 1 && steps[end - 2]! > to) end--;
  const size = Math.ceil((end - first) / stretches);
  const indices: number[] = [];
  for (let start = first; start < end; start += size) {
    let low = -1;
    let high = -1;
    for (let index = start; index < Math.min(start + size, end); index++) {
      const value = values[index]!;
      if (!Number.isFinite(value)) continue;
      if (low < 0 || value < values[low]!) low = index;
      if (high < 0 || value > values[high]!) high = index;
    }
    if (low >= 0) indices.push(Math.min(low, high));
    if (low !== high) indices.push(Math.max(low, high));
  }
  if (indices.at(-1) !== end - 1 && Number.isFinite(values[end - 1])) indices.push(end - 1);
  return indices;
}
