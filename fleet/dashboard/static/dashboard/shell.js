// The job's terminal, through the tunnel. gpufleet/tunnel/messages.py describes the messages.
const panel = document.getElementById("shell");
const [screen, status] = ["shell-screen", "shell-status"].map((id) => document.getElementById(id));
const ACK_EVERY_BYTES = 256 * 1024;
const OVERHEAD_BYTES = 100;
const PASTE_BYTES = 64 * 1024;
const RETRY_MS = 1000;
let [terminal, socket, offset, decoder] = [null, null, null, new TextDecoder()];

function size() {
  const probe = screen.appendChild(Object.assign(document.createElement("span"), { textContent: "W".repeat(20) }));
  const width = probe.getBoundingClientRect().width / 20;
  probe.remove();
  const height = parseFloat(getComputedStyle(screen).lineHeight);
  return { columns: Math.max(20, Math.floor(screen.clientWidth / width)), rows: Math.max(5, Math.floor(screen.clientHeight / height)) };
}

function type(text) {
  if (socket?.readyState !== WebSocket.OPEN) return;
  const bytes = new TextEncoder().encode(text);
  for (let at = 0; at < bytes.length; at += PASTE_BYTES) socket.send(new Uint8Array([0, ...bytes.subarray(at, at + PASTE_BYTES)]));
}

function start() {
  const { columns, rows } = size();
  terminal = new Terminal({ cols: columns, rows, scrollback: 5000 });
  terminal.on("data", type);
  terminal.open(screen);
  new ResizeObserver(() => {
    const now = size();
    if (!panel.open || (now.columns === terminal.cols && now.rows === terminal.rows)) return;
    terminal.resize(now.columns, now.rows);
    if (socket?.readyState === WebSocket.OPEN) socket.send(JSON.stringify(now));
  }).observe(screen);
}

function connect() {
  if (!panel.open || socket) return;
  const { state } = document.getElementById("job-heading").dataset;
  if (state !== "running") {
    status.textContent = state === "queued" ? "It opens once the job runs." : "The job has ended.";
    if (state === "queued") setTimeout(connect, RETRY_MS);
    return;
  }
  if (!terminal) start();
  const own = (socket = new WebSocket(`${location.origin.replace("http", "ws")}/api/v1/jobs/${panel.dataset.job}/tunnel`));
  let [ending, unacknowledged] = ["", 0];
  own.binaryType = "arraybuffer";
  own.onopen = () => own.send(JSON.stringify({ target: "terminal", term: "xterm-256color", offset, ...size() }));
  own.onmessage = ({ data }) => {
    if (typeof data === "string") {
      const control = JSON.parse(data);
      offset = control.offset ?? offset;
      if (control.ready) status.textContent = "Connected. It keeps running if you leave this page.";
      if (control.error) status.textContent = control.error.replaceAll("`", "");
      if (control.error && control.status < 500 && control.status !== 409) ending = status.textContent;
      if (control.exit !== undefined) ending = `Its shell has exited with ${control.exit}.`;
      if (ending || control.last) own.close();
      return;
    }
    const bytes = new Uint8Array(data);
    terminal.write(decoder.decode(bytes.subarray(1), { stream: true }));
    if (bytes[0] === 0) offset += bytes.length - 1;
    unacknowledged += bytes.length - 1 + OVERHEAD_BYTES;
    if (unacknowledged < ACK_EVERY_BYTES) return;
    own.send(JSON.stringify({ ack: unacknowledged }));
    unacknowledged = 0;
  };
  own.onclose = () => {
    socket = null;
    if (ending) {
      [status.textContent, offset] = [ending, null];
      return;
    }
    if (status.textContent.startsWith("Connected")) status.textContent = "The connection is lost. Trying again…";
    setTimeout(connect, RETRY_MS);
  };
}

panel.addEventListener("toggle", () => (panel.open ? connect() : socket?.close()));
connect();
