// Which attempt, node and stage the job page's log and charts are of.
import { watch } from "./live.js";
import { LogView } from "./log.js";
import { MetricsView } from "./metrics.js";

const [choice, stages, search] = ["part", "stage", "log-search"].map((id) => document.getElementById(id));
const { job } = document.getElementById("log").dataset;
const api = `/api/v1/jobs/${job}`;
const picked = new Set();
let [shown, log, metrics] = ["", null, null];

/** Until the reader picks one, follow the latest attempt and its stage. */
function wanted() {
  const { dataset } = document.getElementById("job-heading");
  const parts = dataset.parts.split(" ").filter(Boolean);
  for (const part of parts.slice(choice.length)) {
    const [attempt, rank, node] = part.split(":");
    const isBack = parts.slice(0, parts.indexOf(part)).some((one) => one.startsWith(`${attempt}:`) && one.endsWith(`:${node}`));
    choice.add(new Option(`Attempt ${attempt} on ${node}${isBack ? `, rejoined as rank ${rank}` : ""}`, part));
  }
  choice.hidden = parts.length < 2;
  if (!parts.length) return "";
  if (!picked.has(choice)) choice.value = parts.find((part) => parseInt(part) === parseInt(parts.at(-1)));
  if (!picked.has(stages) && !stages.hidden) stages.querySelector(`[value=${dataset.stage}]`).checked = true;
  const [attempt, rank] = choice.value.split(":");
  return String(new URLSearchParams({ attempt, rank, setup: stages.querySelector(":checked").value === "setup" }));
}

const refresh = watch([`job.${job}`], async () => {
  const query = wanted();
  if (query !== shown) {
    shown = query;
    document.getElementById("raw").href = `${api}/logs?${query}`;
    [log, metrics].forEach((view) => view?.close());
    [log, metrics] = [new LogView(`${api}/logs`, query), new MetricsView(`${api}/metrics?${query}`)];
    if (search.elements.q.value) log.search(search.elements.q.value);
  }
  await Promise.all([log?.refresh(), metrics?.refresh()]);
});

function follow() {
  search.reset();
  log?.follow();
  refresh();
}

for (const control of [choice, stages]) control.addEventListener("change", () => picked.add(control) && refresh());
search.addEventListener("submit", (event) => {
  event.preventDefault();
  if (search.elements.q.value) log?.search(search.elements.q.value);
  else follow();
});
document.getElementById("follow").addEventListener("click", follow);
search.elements.q.value ||= new URLSearchParams(location.search).get("q") ?? "";
document.addEventListener("htmx:after:swap", () => wanted() !== shown && refresh());
refresh();
