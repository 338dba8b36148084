// Several jobs' metrics, one chart for each metric, with a line for each job.

import { Chart } from "./chart.js";
import { watch } from "./live.js";

const MAX_CHARTS = 12;
const container = document.getElementById("curves");
const charts = new Map();
// By job, for a page that names its lines itself.
const ownLabels = JSON.parse(document.getElementById("curve-labels")?.textContent ?? "{}");
let shownJobs = "";

async function draw() {
  const jobs = document.querySelector("[data-charted]").dataset.charted;
  const answer = jobs && (await fetch(`${container.dataset.url}?jobs=${jobs}`));
  if (!answer?.ok) return;
  const { labels, series } = await answer.json();
  for (const job of Object.keys(labels)) labels[job] = ownLabels[job] ?? labels[job];
  if (jobs !== shownJobs) {
    shownJobs = jobs;
    charts.clear();
    container.replaceChildren();
  }
  for (const [name, byJob] of Object.entries(series).slice(0, MAX_CHARTS)) {
    container.hidden = false;
    if (!charts.has(name)) charts.set(name, new Chart(container, { title: name, labels: Object.values(labels), xLabel: "step" }));
    const lines = Object.keys(labels).map((job) => new Map(byJob[job] ?? []));
    const steps = [...new Set(lines.flatMap((line) => [...line.keys()]))].sort((a, b) => a - b);
    charts.get(name).show([steps, ...lines.map((line) => steps.map((step) => line.get(step) ?? null))]);
  }
}

if (container) watch(["jobs"], draw)();
