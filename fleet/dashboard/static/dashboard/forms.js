// Forms that call the REST API, so that the pages can do nothing that it can't.
//
//   data-api="PUT /secrets/{name}"   a field named in the path goes there; the others are the body
//   name="quota.gpus"                a key within a section
//   data-as="list" or "pairs"        ticked boxes as a list, or lines of KEY=value as a mapping
//   data-as="json"                   the value is JSON already
//   data-then="stay" or a path       by default the page is loaded again; {id} in a path is that key of the answer
//   data-show="token"                that key of the answer goes into the form's hidden command box
const trouble = document.getElementById("trouble");
const sending = new Set();

function tell(text, isError = true) {
  trouble.querySelector("span").textContent = text;
  trouble.classList.toggle("error", isError);
  trouble.hidden = false;
}

export async function call(method, path, body) {
  const headers = { "X-Requested-With": "gpufleet", "Content-Type": "application/json" };
  const answer = await fetch(`/api/v1${path}`, { method, headers, body: JSON.stringify(body) }).catch(() => {
    throw new Error("The server can't be reached. Try again in a moment.");
  });
  const data = await answer.json().catch(() => ({}));
  if (!answer.ok) throw new Error(data.detail ?? `The server answered ${answer.status}. Try again.`);
  return data;
}

function pairs(text) {
  const lines = text.split("\n").map((line) => line.trim()).filter(Boolean);
  return Object.fromEntries(lines.map((line) => (/^[^/]*=/.test(line) ? line.split(/\s*=\s*(.*)/, 2) : ["*", line])));
}

function valuesOf(form, submitter) {
  const values = {};
  for (const element of form.elements) {
    const { name, value, type, checked, disabled, dataset } = element;
    if (!name || disabled || (type === "submit" && element !== submitter)) continue;
    const [first, inner] = name.split(".");
    const [within, key] = inner ? [(values[first] ??= {}), inner] : [values, first];
    if (dataset.as === "list") (within[key] ??= []).push(...(checked ? [value] : []));
    else if (dataset.as === "pairs") within[key] = pairs(value);
    else if (dataset.as === "json") within[key] = JSON.parse(value);
    else within[key] = type === "checkbox" ? checked : value || (type === "email" ? "" : null);
  }
  return values;
}

async function send(form, submitter) {
  const [method, pattern] = form.dataset.api.split(" ");
  const body = valuesOf(form, submitter);
  const path = pattern.replace(/\{(\w+)\}/g, (_, name) => {
    const value = encodeURIComponent(body[name].trim());
    delete body[name];
    return value;
  });
  const answer = await call(method, path, body);
  const { show, then, done } = form.dataset;
  if (show) {
    const box = document.getElementById(`shown-${show}`);
    box.querySelector("[data-answer]").textContent = answer[show];
    box.hidden = false;
    box.scrollIntoView({ block: "nearest" });
    form.reset();
    document.querySelectorAll("[data-refreshed]").forEach((region) => htmx.trigger(region, "refresh"));
  } else if (done) tell(done, false);
  else if (!then) location.reload();
  else if (then !== "stay") {
    location.assign(then.replace(/\{(\w+)\}/, (_, key) => encodeURIComponent(answer[key])));
    // Another click must do nothing until the page is gone. It works again after Back.
    await new Promise((done) => addEventListener("pageshow", done, { once: true }));
  }
}

document.addEventListener("submit", async (event) => {
  const form = event.target;
  const refused = form.dataset.confirm && !confirm(form.dataset.confirm);
  if (refused || form.dataset.api) event.preventDefault();
  if (refused || !form.dataset.api) return;
  if (sending.has(form)) return;
  sending.add(form);
  trouble.hidden = true;
  await send(form, event.submitter).catch((error) => tell(error.message));
  sending.delete(form);
});
trouble.querySelector("button").addEventListener("click", () => (trouble.hidden = true));
