// What every page does.

import "./forms.js";
import { goLive, watch } from "./live.js";

// The server keeps the zone in a cookie that no script can read, as jobs' pages share this host's cookies.
const { timeZone } = Intl.DateTimeFormat().resolvedOptions();
if (timeZone !== document.body.dataset.zone) fetch("/login", { method: "HEAD", headers: { "X-Gpufleet-Zone": timeZone }, keepalive: true });

// htmx fetches a region and morphs it into place, which keeps scroll position, selection and focus.
for (const region of document.querySelectorAll("[data-topics]")) {
  watch(region.dataset.topics.split(" "), () => {
    const finished = new Promise((done) => {
      region.addEventListener("htmx:finally:request", done, { once: true });
      setTimeout(done, 15000);
    });
    htmx.process(region);
    htmx.trigger(region, "refresh");
    return finished;
  });
}

// A redirect means that the login has ended, and the login page belongs in no region.
document.addEventListener("htmx:before:response", (event) => {
  if (!event.detail.ctx.response.raw.redirected) return;
  event.preventDefault();
  location.reload();
});

document.addEventListener("click", async ({ target }) => {
  if (!target.matches("[data-copy]")) return;
  getSelection().selectAllChildren(target.previousElementSibling);
  // Browsers offer the clipboard only over HTTPS and on loopback.
  if (navigator.clipboard) await navigator.clipboard.writeText(target.previousElementSibling.textContent);
  else document.execCommand("copy");
  target.textContent = "Copied";
  setTimeout(() => (target.textContent = "Copy"), 1500);
});

// A form's key makes a double click one job. After Back, the reader means another.
addEventListener("pageshow", ({ persisted }) => {
  if (!persisted && performance.getEntriesByType("navigation")[0]?.type !== "back_forward") return;
  for (const key of document.querySelectorAll("input[type=hidden][name=key]")) key.value = crypto.getRandomValues(new Uint32Array(4)).join("");
});

if (document.getElementById("connection")) goLive();
