// A chart for each metric of one job. Past the first few, the reader picks.
import { Chart } from "./chart.js";

const SHOWN_AT_FIRST = 6;
const MAX_NAMES = 300;
const [charts, choice] = ["charts", "metric-choice"].map((id) => document.getElementById(id));

/** `{"val": {"loss": 1}}` gives `val.loss`. */
function* numbersOf(point, prefix = "") {
  for (const [name, value] of Object.entries(point)) {
    if (typeof value === "number") yield [prefix + name, value];
    else if (value?.constructor === Object) yield* numbersOf(value, `${prefix}${name}.`);
  }
}

/** The position of the next point of a `line`, as Line.place in positions.py explains. */
function place(run, line, step, epoch) {
  if (typeof step !== "number") return (line.position = Math.max(run.position, line.position + 1));
  if (line.first === undefined) Object.assign(line, { first: step, restarts: run.restarts, offset: run.offset });
  else if (step > line.step) line.stride = step - line.step;
  else if (epoch > line.epoch || (step === line.step ? line.restarts < run.restarts : step <= line.first)) {
    line.restarts = Math.max(line.restarts + 1, run.restarts);
    if (line.restarts > run.restarts) Object.assign(run, { restarts: line.restarts, offset: line.position + (step ? 0 : line.stride) });
    line.offset = run.offset;
  }
  Object.assign(line, { step, epoch });
  return (line.position = run.position = line.offset + step);
}

export class MetricsView {
  constructor(url) {
    Object.assign(this, { url, cursor: "0", series: new Map(), lines: new Map(), closed: false });
    this.run = { restarts: 0, offset: 0, position: 0 };
    for (const element of [charts, choice]) Object.assign(element, { hidden: true }).replaceChildren();
  }

  close() {
    this.closed = true;
  }

  async refresh() {
    const changed = new Set();
    for (let more = true; more; ) {
      const page = await (await fetch(`${this.url}&limit=10000&cursor=${this.cursor}`)).json();
      if (this.closed || !page.items) break;
      page.items.forEach((point) => this.add(point, changed));
      [this.cursor, more] = [page.end, page.next];
    }
    changed.forEach((series) => this.draw(series));
  }

  add(point, changed) {
    if (point.ranks) return;
    const keys = Object.keys(point).slice(0, 8).join();
    if (!this.lines.has(keys)) this.lines.set(keys, { position: 0, stride: 1 });
    const step = place(this.run, this.lines.get(keys), point.step, point.epoch ?? 0);
    for (const [name, value] of numbersOf(point)) {
      const series = !["step", "total_steps", "rung"].includes(name) && (this.series.get(name) ?? this.start(name));
      if (!series) continue;
      // A job that goes back to a checkpoint redraws from there.
      while (series.xs.at(-1) >= step) [series.xs, series.ys].forEach((column) => column.pop());
      series.xs.push(step);
      series.ys.push(value);
      changed.add(series);
    }
  }

  start(name) {
    if (this.series.size === MAX_NAMES) return null;
    const box = Object.assign(document.createElement("input"), { type: "checkbox", checked: this.series.size < SHOWN_AT_FIRST });
    const series = { name, box, xs: [], ys: [] };
    box.onchange = () => this.draw(series);
    choice.appendChild(document.createElement("label")).append(box, " ", name);
    choice.hidden = this.series.set(name, series).size <= SHOWN_AT_FIRST;
    return series;
  }

  draw(series) {
    if (series.box.checked) {
      charts.hidden = false;
      series.chart ??= new Chart(charts, { title: series.name, labels: [series.name], xLabel: "step" });
      series.chart.show([series.xs, series.ys]);
    }
    if (series.chart) series.chart.panel.hidden = !series.box.checked;
  }
}
