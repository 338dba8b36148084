// A click on a card's free time ahead opens the form for booking its node from then.

document.addEventListener("click", ({ target, clientX }) => {
  const lanes = target.closest(".lanes[data-book]");
  if (!lanes || target.closest("a")) return;
  const { from, span } = lanes.closest(".timeline").dataset;
  const { left, width } = lanes.getBoundingClientRect();
  const step = span > 86400 ? 3600 : span > 3600 ? 900 : 60;
  const start = 1000 * step * Math.round((Number(from) + (span * (clientX - left)) / width) / step);
  if (start <= Date.now()) return;
  location.assign(`${lanes.dataset.book}&${new URLSearchParams({ start_at: new Date(start).toISOString() })}`);
});
