// Forms that call the REST API, so that the pages can do nothing that it can't.
//
//   data-api="PUT /secrets/{name}"   a field named in the path goes there; the others are the body
//   name="quota.gpus"                a key within a section
//   data-as="list" or "pairs"        ticked boxes as a list, or lines of KEY=value as a mapping
//   data-as="json"                   the value is JSON already
//   data-as="secret"                 a text area in which Enter sends the form
//   data-only-changes                only edited fields are sent, so a page that has long been open undoes nothing
//   data-confirm="Retire {name}?"    on the form or the button; {name} is that field's value
//   data-adds="Replace it?"          the question to ask if the name is in use; if empty, that is an error
//   data-previews="Merge?"           the question to ask, over what a dry run says
//   data-then="stay" or a path       by default the page is loaded again; {id} in a path is that key of the answer
//   data-done="Saved."               says that, and stays
//   data-show="token"                that key of the answer goes into the page's hidden command box
//
// An answer's `notice` is shown, also on the page that comes next.
const trouble = document.getElementById("trouble");
const NOTICE = "gpufleet-notice";
const REPEAT_MS = 700; // the same request again this soon is the same click
const LEAVING_MS = 10000; // a page that is still here by then is not going
const busy = new Set();
let last = {};

function tell(text, isError = true) {
  trouble.querySelector("span").textContent = text;
  trouble.classList.toggle("error", isError);
  trouble.hidden = false;
}

export async function call(method, path, body, more = {}) {
  const headers = { "X-Requested-With": "gpufleet", "Content-Type": "application/json", ...more };
  const answer = await fetch(`/api/v1${path}`, { method, headers, body: JSON.stringify(body) }).catch(() => {
    throw new Error("The server can't be reached. Try again in a moment.");
  });
  const data = await answer.json().catch(() => ({}));
  if (answer.ok) return data;
  const { status } = answer;
  const text = status === 401 ? "Your login has ended. Log in again in another tab, and repeat this." : data.detail;
  throw Object.assign(new Error(text ?? `The server answered ${status}. Try again.`), { status, errors: data.errors });
}

const fieldError = (field, message) => Object.assign(new Error(message), { errors: [{ field, message }] });

function pairs(text, field) {
  const lines = text.split("\n").map((line) => line.trim()).filter(Boolean);
  const found = lines.map((line) => (/^[^/]*=/.test(line) ? line.split(/\s*=\s*(.*)/, 2) : ["*", line]));
  const twice = found.find(([key], at) => found.findIndex(([other]) => other === key) < at);
  if (twice) throw fieldError(field, `has two lines for ${twice[0] === "*" ? "all others" : twice[0]}; keep one`);
  return Object.fromEntries(found);
}

function isEdited(element) {
  if (element.type === "checkbox") return element.checked !== element.defaultChecked;
  if (element.options) return [...element.options].some((one) => one.selected !== one.defaultSelected);
  return element.value !== element.defaultValue;
}

function valuesOf(form, submitter) {
  const values = {};
  const edited = new Set([...form.elements].filter((one) => one.name && isEdited(one)).map((one) => one.name));
  for (const element of form.elements) {
    const { name, value, type, checked, disabled, dataset } = element;
    if (!name || disabled || (type === "submit" && element !== submitter)) continue;
    if ("onlyChanges" in form.dataset && !["hidden", "submit"].includes(type) && !edited.has(name)) continue;
    const [first, inner] = name.split(".");
    const [within, key] = inner ? [(values[first] ??= {}), inner] : [values, first];
    if (dataset.as === "list") (within[key] ??= []).push(...(checked ? [value] : []));
    else if (dataset.as === "pairs") within[key] = pairs(value, name);
    else if (dataset.as === "json") within[key] = JSON.parse(value);
    // A key that was copied with the end of its line is still one line.
    else if (dataset.as === "secret") within[key] = value.replace(/^([^\n]*)\n+$/, "$1");
    else within[key] = type === "checkbox" ? checked : value || (type === "email" ? "" : null);
  }
  return values;
}

function requestOf(form, submitter) {
  const [method, pattern] = form.dataset.api.split(" ");
  const body = valuesOf(form, submitter);
  const path = pattern.replace(/\{(\w+)\}/g, (_, name) => {
    const value = (body[name] ?? "").trim();
    // None of these would reach the route.
    if (/^\.*$|\//.test(value)) throw fieldError(name, "must have letters or digits, and no slash");
    delete body[name];
    return encodeURIComponent(value);
  });
  return { method, path, body };
}

/** Make the request, after any question that it needs. Returns nothing if the reader says no. */
async function ask({ adds, previews }, { method, path, body }) {
  if (previews) {
    const withOption = (option) => (method === "DELETE" ? [`${path}?${option}=true`] : [path, { ...body, [option]: true }]);
    const { notice } = await call(method, ...withOption("dry_run"));
    return confirm(`${previews}\n\n${notice}`) && call(method, ...withOption("expose"));
  }
  if (adds === undefined) return call(method, path, body);
  return call(method, path, body, { "If-None-Match": "*" }).catch((error) => {
    if (error.status !== 412 || !adds) throw error;
    return confirm(`${error.message} ${adds}`) && call(method, path, body);
  });
}

/** Wait until the page is shown again after Back, or turns out to stay. */
const leaving = () =>
  new Promise((done) => {
    addEventListener("pageshow", done, { once: true });
    setTimeout(done, LEAVING_MS);
  });

const fill = (pattern, valueOf) => pattern.replace(/\{([\w.]+)\}/g, (whole, key) => valueOf(key) ?? whole);

async function send(form, submitter) {
  const request = requestOf(form, submitter);
  const sent = JSON.stringify(request);
  if (sent === last.sent && performance.now() < last.at + REPEAT_MS) return;
  const { show, then, done } = form.dataset;
  const answer = await ask(form.dataset, request);
  if (!answer) return;
  last = { sent, at: performance.now() };
  if (show) {
    const box = document.getElementById(`shown-${show}`);
    for (const place of box.querySelectorAll("[data-answer]")) place.textContent = answer[place.dataset.answer || show];
    box.hidden = false;
    box.scrollIntoView({ block: "nearest" });
    form.reset();
    if (form.closest("[data-saved]")) return;
    document.querySelectorAll("[data-refreshed]").forEach((region) => htmx.trigger(region, "refresh"));
  } else if (done || then === "stay") {
    if (done || answer.notice) tell([done, answer.notice].filter(Boolean).join(" "), false);
    // What was saved is read back, with whatever someone else changed meanwhile.
    const region = form.closest("[data-saved]");
    if (region) htmx.trigger(region, "saved");
  } else {
    if (answer.notice) sessionStorage.setItem(NOTICE, answer.notice);
    if (then) location.assign(fill(then, (key) => encodeURIComponent(answer[key])));
    else location.reload();
    await leaving();
  }
}

/** Show an error, calling each field by its label. */
function complain(form, error) {
  const lines = (error.errors ?? []).map(({ field, message }) => {
    const control = [...form.elements].find(({ name }) => name && `${field}.`.startsWith(`${name}.`));
    const label = control?.labels?.[0]?.firstChild?.textContent.trim() || control?.ariaLabel;
    if (label) control.setAttribute("aria-invalid", "true");
    return label ? `${label}: ${message}` : [field, message].filter(Boolean).join(": ");
  });
  tell(lines.join("\n") || error.message);
  form.querySelector("[aria-invalid]")?.focus();
}

document.addEventListener("submit", async (event) => {
  const { target: form, submitter } = event;
  const { api } = form.dataset;
  // A live region may put a new form in this one's place.
  const key = api ?? form;
  if (!api && (event.defaultPrevented || form.method !== "post")) return;
  const question = submitter?.dataset.confirm ?? form.dataset.confirm;
  const goes = !busy.has(key) && (!question || confirm(fill(question, (name) => form.elements[name]?.value)));
  if (api || !goes) event.preventDefault();
  if (!goes) return;
  busy.add(key);
  if (api) {
    trouble.hidden = true;
    form.querySelectorAll("[aria-invalid]").forEach((control) => control.removeAttribute("aria-invalid"));
    await send(form, submitter).catch((error) => complain(form, error));
  } else await leaving();
  busy.delete(key);
});

// The second click of a double click may land on the button that the first one brought, such as Resume.
document.addEventListener("click", (event) => {
  const button = event.target.closest("button");
  if (event.detail > 1 && button?.type === "submit" && button.form?.dataset.api) event.preventDefault();
});

document.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.target.dataset?.as !== "secret") return;
  event.preventDefault();
  event.target.form.requestSubmit();
});

trouble.querySelector("button").addEventListener("click", () => (trouble.hidden = true));
if (sessionStorage.getItem(NOTICE)) tell(sessionStorage.getItem(NOTICE), false);
sessionStorage.removeItem(NOTICE);
