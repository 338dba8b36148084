// The node page's charts: stored samples, with each new reading added as it comes.

import { Chart } from "./chart.js";
import { watch } from "./live.js";

const OF_CARDS = { vram: "VRAM used, GiB", utilization: "GPU busy, %", temperature: "Temperature, °C", power: "Power, W" };
const OF_HOST = { ram: "RAM in use, GiB", cpu: "CPU busy, %" };
const section = document.getElementById("history");
const container = document.getElementById("charts");
let [loadedSpan, periodS, samples, charts] = [null, 0, [], new Map()];

function linesOf(measure, cards) {
  const lines = measure in OF_HOST ? [[measure, "host"]] : cards.map((card) => [
    `${measure}:${card.uuid}`,
    `card ${card.index}${card.simulated ? " (simulated)" : ""}`,
  ]);
  return lines.filter(([key]) => samples.some(([, values]) => key in values));
}

function draw(cards) {
  // A stretch with no readings is a gap in the line, not a slope across it.
  const rows = samples.flatMap((sample, n) =>
    n && sample[0] - samples[n - 1][0] > Math.max(3 * periodS, 90) ? [[sample[0] - 1, {}], sample] : [sample],
  );
  for (const [measure, title] of Object.entries({ ...OF_CARDS, ...OF_HOST })) {
    const lines = linesOf(measure, cards);
    const labels = lines.map(([, label]) => label);
    if (charts.get(measure)?.labels !== labels.join()) {
      charts.get(measure)?.chart?.panel.remove();
      const chart = lines.length ? new Chart(container, { title, labels, xLabel: "time", time: true, fromZero: true }) : null;
      charts.set(measure, { labels: labels.join(), chart });
    }
    const unit = title.endsWith("GiB") ? 1024 : 1;
    const columns = lines.map(([key]) => rows.map(([, values]) => (key in values ? values[key] / unit : null)));
    charts.get(measure).chart?.show([rows.map(([time]) => time), ...columns]);
  }
  document.getElementById("no-history").hidden = samples.length > 0;
}

const refresh = watch([section.dataset.topic], async () => {
  const span = section.querySelector(":checked").value;
  const answer = await fetch(section.dataset.url + (span === loadedSpan ? "" : `?span=${span}`));
  if (!answer.ok || answer.redirected) return;
  const data = await answer.json();
  if (data.samples) [loadedSpan, periodS, samples] = [span, data.period_s, data.samples];
  const [newestS] = samples.at(-1) ?? [0];
  if (data.latest && data.latest[0] > newestS + (span > 900 ? periodS : 0)) samples.push(data.latest);
  samples = samples.filter(([time]) => time > (data.latest?.[0] ?? 0) - span);
  draw(data.cards);
});

section.addEventListener("change", refresh);
refresh();
