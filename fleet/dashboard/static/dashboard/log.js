// A log's end, followed as it grows; or the part around a line that a search found.
import { Terminal } from "./terminal.js";

const TAIL_BYTES = 256 * 1024;
const AROUND_BYTES = 4096;
const MAX_MATCHES = 500;
const [element, cutNotice, found, count] = ["log", "log-cut", "found", "found-count"].map((id) => document.getElementById(id));

export class LogView {
  constructor(path, query) {
    Object.assign(this, { path, query });
    this.follow();
  }

  follow() {
    Object.assign(this, { offset: null, pinned: false, searching: null, terminal: new Terminal(element), decoder: new TextDecoder() });
    found.hidden = cutNotice.hidden = true;
  }

  close() {
    this.pinned = true;
    this.searching = null;
  }

  read(offset, limit) {
    return fetch(`${this.path}?${this.query}&offset=${offset}&limit=${limit}`);
  }

  async refresh() {
    const { terminal } = this;
    if (this.pinned) return;
    let answer = await this.read(this.offset ?? -TAIL_BYTES, TAIL_BYTES);
    if (answer.ok && answer.headers.get("X-Log-Size") - answer.headers.get("X-Log-Offset") > TAIL_BYTES) {
      answer = await this.read(-TAIL_BYTES, TAIL_BYTES);
    }
    const bytes = await answer.arrayBuffer();
    if (!answer.ok || this.pinned || terminal !== this.terminal) return;
    const following = element.scrollHeight - element.scrollTop - element.clientHeight < 30;
    const start = Number(answer.headers.get("X-Log-Offset"));
    if (start > (this.offset ?? 0)) this.terminal = Object.assign(new Terminal(element), { cut: true });
    this.offset = start + bytes.byteLength;
    this.terminal.write(this.decoder.decode(bytes, { stream: true }));
    this.terminal.draw();
    cutNotice.hidden = !this.terminal.cut;
    if (following) element.scrollTop = element.scrollHeight;
  }

  async search(text) {
    const [mine, list] = [(this.searching = {}), found.querySelector("ol")];
    list.replaceChildren();
    found.hidden = false;
    count.textContent = "Searching…";
    for (let cursor = "0"; cursor; ) {
      const asked = new URLSearchParams({ q: text, cursor, limit: MAX_MATCHES - list.children.length });
      const page = await (await fetch(`${this.path}/search?${this.query}&${asked}`)).json();
      if (this.searching !== mine) return;
      for (const line of page.items ?? []) {
        const button = list.appendChild(document.createElement("li")).appendChild(document.createElement("button"));
        Object.assign(button, { type: "button", textContent: line.text, onclick: () => this.showAround(line.offset) });
      }
      const lines = list.children.length;
      cursor = lines < MAX_MATCHES && page.next;
      count.textContent = page.detail ?? `${cursor ? "Searching… " : page.next ? "The first " : ""}${lines} line${lines === 1 ? "" : "s"}`;
    }
  }

  async showAround(offset) {
    this.pinned = true;
    const from = Math.max(0, offset - AROUND_BYTES);
    const bytes = await (await this.read(from, 2 * AROUND_BYTES)).arrayBuffer();
    const [before, after] = [bytes.slice(0, offset - from), bytes.slice(offset - from)].map((part) => new TextDecoder().decode(part));
    const terminal = (this.terminal = new Terminal(element));
    terminal.write(from ? before.slice(before.indexOf("\n") + 1) : before);
    const { row } = terminal;
    terminal.write(after);
    terminal.draw();
    cutNotice.hidden = false;
    row.element.className = "match";
    element.scrollTop += row.element.getBoundingClientRect().top - element.getBoundingClientRect().top - element.clientHeight / 2;
  }
}
