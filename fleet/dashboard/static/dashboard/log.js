// A log as a terminal would show it: a carriage return rewrites its line.

const TAIL_BYTES = 256 * 1024;
const MAX_CHARS = 1024 * 1024;
const ESCAPES = /\x1b(\[[0-9;?]*[ -/]*[@-~]|\][^\x07\n]*\x07)/g;

const lastVersion = (line) => line.replace(ESCAPES, "").split("\r").findLast((version) => version) ?? "";

export class LogView {
  constructor(element, cutNotice, url) {
    Object.assign(this, { element, cutNotice, url, offset: null, open: "", chars: 0 });
    this.decoder = new TextDecoder();
    this.openLine = document.createTextNode("");
    element.replaceChildren();
    cutNotice.hidden = true;
  }

  async refresh() {
    let answer = await fetch(`${this.url}&offset=${this.offset ?? -TAIL_BYTES}&limit=${TAIL_BYTES}`);
    if (answer.ok && answer.headers.get("X-Log-Size") - answer.headers.get("X-Log-Offset") > TAIL_BYTES) {
      answer = await fetch(`${this.url}&offset=${-TAIL_BYTES}`);
    }
    if (!answer.ok) return;
    const bytes = await answer.arrayBuffer();
    const start = Number(answer.headers.get("X-Log-Offset"));
    if (start > (this.offset ?? 0)) {
      this.element.replaceChildren();
      Object.assign(this, { open: "", chars: 0 });
      this.cutNotice.hidden = false;
    }
    this.offset = start + bytes.byteLength;
    if (bytes.byteLength) this.add(this.decoder.decode(bytes, { stream: true }));
  }

  add(text) {
    const { element } = this;
    const following = element.scrollHeight - element.scrollTop - element.clientHeight < 30;
    const lines = (this.open + text).split("\n");
    const open = lines.pop();
    this.open = open.slice(open.lastIndexOf("\r", open.length - 2) + 1).slice(-TAIL_BYTES);
    this.openLine.data = lastVersion(open);
    const closed = lines.map((line) => `${lastVersion(line)}\n`).join("");
    if (!this.openLine.isConnected) element.append(this.openLine);
    if (closed) this.openLine.before(closed);
    for (this.chars += closed.length; this.chars > MAX_CHARS; element.firstChild.remove()) {
      this.chars -= element.firstChild.length;
      this.cutNotice.hidden = false;
    }
    if (following) element.scrollTop = element.scrollHeight;
  }
}
