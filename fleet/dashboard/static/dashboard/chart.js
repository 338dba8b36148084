// A titled line chart that follows its container's width and the page's colours.

const COLOURS = ["#3b76ee", "#e08a12", "#1fa36a", "#c5489c", "#8a63d9", "#16a0b8", "#d9533f", "#82902a"];
const HEIGHT = 190;

const variable = (name) => () => getComputedStyle(document.body).getPropertyValue(name);
const short = (value) => (value == null ? "–" : String(Number(value.toPrecision(4))));

const PX_PER_CHARACTER = 7.5;
const widthOf = (labels) => Math.ceil(PX_PER_CHARACTER * Math.max(0, ...(labels ?? []).map((label) => String(label ?? "").length)));

/** Labels the ticks with as few digits as tell them apart. */
function tickLabels(ticks) {
  const written = (digits) => ticks.map((tick) => Number(tick.toPrecision(digits)));
  const values = [4, 6, 8, 12].map(written).find((found) => new Set(found).size === ticks.length) ?? ticks;
  const largest = Math.max(...values.map(Math.abs));
  return values.map((value) => (value && (largest < 1e-3 || largest >= 1e7) ? value.toExponential() : String(value)));
}

/** Labels a time axis in two short lines: the time of day, and under it the day wherever that changes. */
function timeLabels(_, ticks, __, ___, stepS) {
  const dates = ticks.map((seconds) => new Date(1000 * seconds));
  const days = dates.map((date) => date.toLocaleDateString("en-GB", { day: "numeric", month: "short" }));
  if (stepS >= 86400) return days;
  const times = dates.map((date) => date.toLocaleTimeString("en-GB", { timeStyle: stepS < 60 ? "medium" : "short" }));
  return times.map((time, n) => (days[n] === days[n - 1] ? time : `${time}\n${days[n]}`));
}

export class Chart {
  constructor(container, { title, labels, xLabel, time = false, fromZero = false }) {
    this.panel = document.createElement("section");
    this.panel.className = "panel";
    const heading = this.panel.appendChild(document.createElement("h3"));
    this.latest = document.createElement("small");
    heading.append(title, " ", this.latest);
    container.append(this.panel);
    const lines = { stroke: variable("--line"), width: 1 };
    const axis = { stroke: variable("--muted"), grid: lines, ticks: lines };
    const options = {
      width: this.width(),
      height: HEIGHT,
      scales: { x: { time }, y: fromZero ? { range: (_, low, high) => [0, high * 1.1 || 1] } : {} },
      // The last label is centred on the right edge, so half of it needs room there.
      padding: [10, 32, 0, 0],
      axes: [
        time
          ? { ...axis, size: 50, space: 70, values: timeLabels }
          : { ...axis, size: 30, space: (_, __, ___, high) => 30 + widthOf([Math.round(high).toLocaleString()]) },
        { ...axis, size: (_, labels) => Math.max(40, 18 + widthOf(labels)), values: (_, ticks) => tickLabels(ticks) },
      ],
      series: [
        { label: xLabel },
        ...labels.map((label, n) => ({
          label,
          stroke: COLOURS[n % COLOURS.length],
          width: 1.75,
          spanGaps: !time,
          dash: n < COLOURS.length ? [] : [6, 4],
          value: (_, value) => short(value),
        })),
      ],
    };
    this.plot = new uPlot(options, [[], ...labels.map(() => [])], this.panel);
    new ResizeObserver(() => this.plot.setSize({ width: this.width(), height: HEIGHT })).observe(this.panel);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.plot.redraw());
  }

  width() {
    return Math.max(200, this.panel.clientWidth - 24);
  }

  /** `columns` is the x values, then each series' values. */
  show(columns) {
    this.plot.setData(columns);
    this.panel.dataset.points = columns[0].length;
    this.panel.dataset.last = columns[0].at(-1);
    this.latest.textContent = columns.length === 2 ? short(columns[1].findLast((value) => value != null)) : "";
  }
}
