// The server says which topics changed. Whatever shows one of them fetches itself again.

const PAUSE_MS = Math.max(400, document.body.dataset.pauseMs); // between two refreshes of one thing
const TICK_MS = 5000; // ages and ETAs move even when nothing happens
const SILENCE_MS = 12000;

const watchers = [];
let socket;
let heardAt = 0;

/** Call `refresh` when one of `topics` changes. Calls never overlap, and none is lost. */
export function watch(topics, refresh) {
  let running = false;
  let again = false;
  async function run() {
    again = true;
    if (running || document.hidden) return;
    running = true;
    while (again) {
      again = false;
      const began = performance.now();
      await Promise.resolve().then(refresh).catch(console.warn);
      // A slow answer means a busy server, so ask less often.
      await new Promise((done) => setTimeout(done, Math.max(PAUSE_MS, 3 * (performance.now() - began))));
    }
    running = false;
  }
  watchers.push({ topics, run });
  return run;
}

const refreshAll = () => watchers.forEach((watcher) => watcher.run());

function show(state, text) {
  const badge = document.getElementById("connection");
  badge.dataset.state = state;
  badge.textContent = text;
}

async function reconnect() {
  socket.onclose = socket.onmessage = socket.onopen = null;
  socket.close();
  show("lost", "Connection lost; retrying");
  const answer = await fetch("/api/v1/me", { signal: AbortSignal.timeout(TICK_MS) }).catch(() => null);
  if (answer?.status === 401) location.reload();
  else setTimeout(connect, 1000);
}

function connect() {
  socket = new WebSocket(`${location.origin.replace("http", "ws")}/live`);
  socket.onclose = reconnect;
  socket.onopen = () => {
    heardAt = Date.now();
    show("live", "Live");
    refreshAll();
  };
  socket.onmessage = (message) => {
    heardAt = Date.now();
    const changed = new Set(JSON.parse(message.data));
    for (const { topics, run } of watchers) if (topics.some((topic) => changed.has(topic))) run();
  };
}

export function goLive() {
  connect();
  document.addEventListener("visibilitychange", () => {
    heardAt = Date.now();
    refreshAll();
  });
  setInterval(() => {
    if (socket.readyState !== WebSocket.OPEN) return;
    if (!document.hidden && Date.now() - heardAt > SILENCE_MS) return reconnect();
    socket.send("{}");
    refreshAll();
  }, TICK_MS);
}
