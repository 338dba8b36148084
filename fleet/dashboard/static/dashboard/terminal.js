// Text as a terminal would show it: colours, and progress bars that redraw their lines.
const TOKENS = /\x1b\[([0-9;:?]*)[ -/]*([@-~])|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[\r\n]|[^\x1b\r\n]+|\x1b/g;
const UNFINISHED = /\x1b(\[[0-9;:?]{0,40})?$/;
const MAX_ROWS = 5000;
const MAX_ROW_CHARS = 20000;
// Black is lightened, so that all can be read on the log's dark ground.
const PALETTE = ["#8b949e", "#ff7b72", "#56d364", "#e3b341", "#79c0ff", "#d2a8ff", "#56d4dd", "#d9dfe8"];

function indexed(n) {
  if (n < 16) return PALETTE[n % 8];
  const levels = n > 231 ? Array(3).fill(8 + 10 * (n - 232)) : [36, 6, 1].map((unit) => (Math.floor((n - 16) / unit) % 6) * 51);
  return `rgb(${levels})`;
}

function restyled(style, parameters) {
  const codes = parameters.split(/[;:]/).map(Number);
  while (codes.length) {
    const code = codes.shift();
    const extended = [38, 48].includes(code) && (codes.shift() === 5 ? indexed(codes.shift()) : `rgb(${codes.splice(0, 3)})`);
    if (code === 0) style = {};
    else if (code === 1 || code === 22) style = { ...style, fontWeight: code === 1 ? "bold" : "" };
    else if (code === 38 || code === 39) style = { ...style, color: extended || "" };
    else if (/^[39][0-7]$/.test(code)) style = { ...style, color: PALETTE[code % 10] };
  }
  return style;
}

export class Terminal {
  constructor(element) {
    Object.assign(this, { element, rows: [{ parts: [] }], cursor: 0, style: {}, returned: false, held: "", cut: false });
    element.replaceChildren();
  }

  /** The row that is being written. */
  get row() {
    return this.rows[this.cursor];
  }

  write(text) {
    text = this.held + text;
    this.held = text.slice(-50).match(UNFINISHED)?.[0] ?? "";
    for (const [token, parameters, command] of text.slice(0, text.length - this.held.length).matchAll(TOKENS)) {
      if (token === "\n") this.rows[++this.cursor] ??= { parts: [] };
      else if (command === "A") this.cursor = Math.max(0, this.cursor - (Number(parameters) || 1));
      else if (command === "m") this.style = restyled(this.style, parameters);
      else if (token[0] !== "\x1b" && token !== "\r") this.put(token);
      this.returned ||= token === "\r" || token === "\n" || command === "G";
    }
  }

  put(text) {
    const { row } = this;
    if (this.returned) Object.assign(row, { parts: [], chars: 0 });
    this.returned = row.drawn = false;
    row.parts.push([text, this.style]);
    for (row.chars = (row.chars ?? 0) + text.length; row.chars > MAX_ROW_CHARS && row.parts.length > 1; this.cut = true) {
      row.chars -= row.parts.shift()[0].length;
    }
  }

  /** Only rows that changed are touched, which keeps a selection. */
  draw() {
    const gone = this.rows.splice(0, Math.max(0, Math.min(this.cursor, this.rows.length - MAX_ROWS)));
    gone.forEach((row) => row.element?.remove());
    this.cursor -= gone.length;
    this.cut ||= gone.length > 0;
    for (const row of this.rows) {
      if (row.drawn || (!row.parts.length && row === this.rows.at(-1))) continue;
      row.element ??= this.element.appendChild(document.createElement("span"));
      row.element.replaceChildren(...row.parts.map(styled), "\n");
      row.drawn = true;
    }
  }
}

function styled([text, style]) {
  if (!style.color && !style.fontWeight) return text;
  const span = document.createElement("span");
  Object.assign(span.style, style);
  span.textContent = text;
  return span;
}
