// The submit form's live preview and its uploads.
import { pack } from "./folder.js";

const [form, preview, send] = ["submit", "preview", "send"].map((id) => document.getElementById(id));
const fields = form.elements;
// An error about a data set may be mended in these fields as well as in its own.
const READING = ["format", "columns", "method"];
let [typing, uploading] = [null, 0];

function previewSoon() {
  clearTimeout(typing);
  typing = setTimeout(() => htmx.trigger(preview, "refresh"), 250);
}

/** Removes the errors that a change to this field may have mended. */
function clearErrors(name) {
  form.querySelectorAll("[data-form-error]").forEach((error) => error.remove());
  for (const field of [name, ...(READING.includes(name) ? ["dataset", "eval_dataset"] : [])].map((one) => fields[one])) {
    field?.removeAttribute?.("aria-invalid");
    field?.closest?.(".field")?.querySelectorAll("p.problem").forEach((error) => error.remove());
  }
}

// XMLHttpRequest, because fetch can't tell how far an upload has got.
function upload(blob, status) {
  return new Promise((done, fail) => {
    const request = new XMLHttpRequest();
    request.open("POST", "/api/v1/uploads");
    request.setRequestHeader("X-Requested-With", "gpufleet");
    request.setRequestHeader("Content-Type", "application/octet-stream");
    request.responseType = "json";
    request.upload.onprogress = ({ loaded, total }) => (status.textContent = `Uploading: ${Math.round((100 * loaded) / total)}%`);
    request.onloadend = () =>
      request.status === 201 ? done(request.response.ref) : fail(new Error(request.response?.detail ?? "The upload broke off. Try again."));
    request.send(blob);
  });
}

/** `take` uploads what was picked for the field `name`, and returns what to say of it. */
function onPick(input, name, status, take) {
  input.addEventListener("change", async () => {
    const picked = [...input.files];
    if (!picked.length) return;
    // Otherwise, picking a corrected file of the same name would count as no change.
    input.value = "";
    send.disabled = input.disabled = ++uploading > 0;
    status.className = "";
    clearErrors(name);
    status.textContent = await take(picked).catch((error) => (status.className = "problem") && error.message);
    input.disabled = false;
    send.disabled = --uploading > 0;
    previewSoon();
  });
}

// A field shows its uploads by name. The hidden `uploads` has, for each field, the ref of each name.
const uploads = () => JSON.parse(fields.uploads.value || "{}") ?? {};
for (const box of form.querySelectorAll("[data-upload]")) {
  const name = box.dataset.upload;
  const [field, status] = [fields[name], box.querySelector("[role=status]")];
  const remember = (refs) => (fields.uploads.value = JSON.stringify({ ...uploads(), [name]: refs }));
  const uploaded = () => {
    const names = field.value.split("\n").map((line) => line.trim()).filter((line) => Object.hasOwn(uploads()[name] ?? {}, line));
    return names.length ? `Uploaded ${names.join(", ")}.` : "";
  };
  const showUploaded = () => Object.assign(status, { className: "", textContent: uploaded() });
  onPick(box.querySelector("[type=file]"), name, status, async (picked) => {
    field.value = "";
    remember({});
    const refs = new Map();
    for (const file of picked) refs.set(file.name.replace(/\s/g, " ").trim(), await upload(file, status));
    remember(Object.fromEntries(refs));
    field.value = [...refs.keys()].join("\n");
    return uploaded();
  });
  field.addEventListener("input", showUploaded);
  showUploaded();
}

const [codeStatus, detach] = ["code-status", "code-detach"].map((id) => document.getElementById(id));
function attachCode(ref, git) {
  [fields.code.value, fields.git.value, detach.hidden] = [ref, git ? JSON.stringify(git) : "", !ref];
}
onPick(document.getElementById("code-folder"), "code", codeStatus, async (picked) => {
  attachCode("");
  const { archive, paths, git } = await pack(picked);
  attachCode(await upload(archive, codeStatus), git);
  return `Frozen: ${paths.length} of ${picked.length} files${git ? `, at commit ${git.commit.slice(0, 10)}` : ""}.`;
});
detach.addEventListener("click", () => {
  attachCode("");
  codeStatus.textContent = "No folder is attached.";
  clearErrors("workdir");
  previewSoon();
});

const showDefaultCards = () => (fields.gpus.placeholder = { adapter: "1, if there is one", hold: "1" }[fields.kind.value] ?? "0");
showDefaultCards();
form.addEventListener("input", ({ target }) => {
  clearErrors(target.name);
  showDefaultCards();
  previewSoon();
});
