// The files of a running job, which its worker lists when the panel is opened.
import { call } from "./forms.js";

const panel = document.getElementById("live-files");
const [list, status] = ["ul", "[role=status]"].map((what) => panel.querySelector(what));
const route = `/jobs/${panel.dataset.job}/live-files`;

function shown(bytes) {
  const unit = Math.min(4, Math.floor(Math.log2(bytes || 1) / 10));
  return `${+(bytes / 1024 ** unit).toFixed(1)} ${["B", "KiB", "MiB", "GiB", "TiB"][unit]}`;
}

function row({ path, size_bytes }) {
  const made = (tag, fields) => Object.assign(document.createElement(tag), fields);
  const item = made("li");
  const href = `/api/v1${route}/${path.split("/").map(encodeURIComponent).join("/")}`;
  item.append(made("a", { href, textContent: path }), made("small", { textContent: shown(size_bytes) }));
  return item;
}

async function refresh() {
  if (!panel.open) return;
  try {
    const query = new URLSearchParams({ containing: panel.querySelector("input").value });
    const { items, next } = await call("GET", `${route}?${query}`);
    list.replaceChildren(...items.map(row));
    status.textContent = next ? `These are the first ${items.length}.` : items.length ? "" : "No such files yet.";
  } catch (error) {
    list.replaceChildren();
    status.textContent = error.message.replaceAll("`", "");
  }
}

panel.addEventListener("toggle", refresh);
panel.querySelector("form").addEventListener("submit", (event) => {
  event.preventDefault();
  refresh();
});
