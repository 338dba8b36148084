// The job page's log and charts.

import { Chart } from "./chart.js";
import { watch } from "./live.js";
import { LogView } from "./log.js";

const MAX_CHARTS = 8;
const [log, charts, choice] = ["log", "charts", "part"].map((id) => document.getElementById(id));
const api = `/api/v1/jobs/${log.dataset.job}`;

class MetricsView {
  constructor(url) {
    Object.assign(this, { url, cursor: "0", count: 0, series: new Map() });
    charts.replaceChildren();
    charts.hidden = true;
  }

  async refresh() {
    const changed = new Set();
    for (let more = true; more; ) {
      const answer = await fetch(`${this.url}&limit=10000&cursor=${this.cursor}`);
      if (!answer.ok) break;
      const page = await answer.json();
      page.items.forEach((point) => this.add(point, changed));
      [this.cursor, more] = [page.end, page.next];
    }
    for (const { chart, xs, ys } of changed) chart.show([xs, ys]);
  }

  add(point, changed) {
    if (point.ranks) return;
    const step = typeof point.step === "number" ? point.step : this.count + 1;
    this.count += 1;
    for (const [name, value] of Object.entries(point)) {
      if (typeof value !== "number" || ["step", "total_steps", "rung"].includes(name)) continue;
      if (!this.series.has(name)) {
        if (this.series.size === MAX_CHARTS) continue;
        charts.hidden = false;
        this.series.set(name, { xs: [], ys: [], chart: new Chart(charts, { title: name, labels: [name], xLabel: "step" }) });
      }
      const series = this.series.get(name);
      // A job that goes back to a checkpoint redraws from there.
      while (series.xs.at(-1) >= step) [series.xs, series.ys].forEach((column) => column.pop());
      series.xs.push(step);
      series.ys.push(value);
      changed.add(series);
    }
  }
}

let [shown, views, picked] = [null, [], false];

/** Offer each attempt and node. Until the reader picks one, follow the latest attempt. */
function currentPart() {
  const parts = document.getElementById("job-heading").dataset.parts.split(" ").filter(Boolean);
  for (const part of parts.slice(choice.length)) {
    const [attempt, node] = part.split(":");
    choice.add(new Option(`Attempt ${attempt} on ${node}`, part));
  }
  choice.hidden = parts.length < 2;
  if (!picked && parts.length) choice.value = parts.find((part) => parseInt(part) === parseInt(parts.at(-1)));
  return choice.value;
}

const refresh = watch([`job.${log.dataset.job}`], async () => {
  const part = currentPart();
  if (part && part !== shown) {
    const [attempt, node] = (shown = part).split(":");
    const query = new URLSearchParams({ attempt, node });
    document.getElementById("raw").href = `${api}/logs?${query}`;
    views = [
      new LogView(log, document.getElementById("log-cut"), `${api}/logs?${query}`),
      new MetricsView(`${api}/metrics?${query}`),
    ];
  }
  await Promise.all(views.map((view) => view.refresh()));
});

choice.addEventListener("change", () => {
  picked = true;
  refresh();
});
document.addEventListener("htmx:after:swap", () => currentPart() !== (shown ?? "") && refresh());
refresh();
