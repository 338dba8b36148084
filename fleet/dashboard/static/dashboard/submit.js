// The submit form: its live preview, its tabs, and its errors.
import { restoreDraft, saveDraft } from "./draft.js";
import { setUpStartTime } from "./start_time.js";
import { setUpUploads } from "./uploads.js";

const [form, preview] = ["submit", "preview"].map((id) => document.getElementById(id));
const fields = form.elements;
// An error about a data set may be mended in these fields as well as in its own.
const READING = ["format", "columns", "method"];
// What an empty field means on each tab, where that differs.
const DEFAULTS = {
  gpus: { adapter: "1, if there is one", hold: "1", command: "0" },
  time_limit: { hold: "4h", command: "none" },
};
let typing = null;

/** Removes the errors that a change to this control may have mended. */
function clearErrors(control) {
  form.querySelectorAll("[data-form-error]").forEach((error) => error.remove());
  const others = READING.includes(control.name) ? [fields.dataset, fields.eval_dataset] : [];
  if (control === fields.code) others.push(document.getElementById("code-folder"), fields.workdir);
  for (const box of [control, ...others].map((one) => one.closest(".field")).filter(Boolean)) {
    box.querySelector("[aria-invalid]")?.removeAttribute("aria-invalid");
    box.querySelectorAll("p.problem").forEach((error) => error.remove());
  }
}

function showTab() {
  const kind = fields.kind.value;
  for (const [name, byTab] of Object.entries(DEFAULTS)) form.querySelector(`[name=${name}]`).placeholder = byTab[kind] ?? byTab.command;
  if (kind === "command" && fields.vram.value) fields.gpus.placeholder = "1";
  document.getElementById("id_vram_helptext").textContent = kind === "hold" ? "Such as 8GiB." : "Such as 8GiB, or auto.";
  // A half-typed time that is out of sight must not block the form.
  document.getElementById("id_start_at").disabled = kind === "file";
  // The job file and the fields are two drafts, and only the one in sight is sent.
  const typed = [...form.querySelectorAll("input[type=text], textarea")].filter((one) => one.value !== one.defaultValue);
  document.getElementById("file-edited").hidden = !typed.includes(fields.file);
  document.getElementById("fields-edited").hidden = typed.every((one) => one === fields.file);
}

if (!("refused" in form.dataset)) restoreDraft(form);
setUpStartTime(form);
setUpUploads(form);
fields.priority.placeholder = Math.min(50, form.dataset.highestPriority);
showTab();
saveDraft(form);

form.addEventListener("input", ({ target }) => {
  clearErrors(target);
  showTab();
  clearTimeout(typing);
  typing = setTimeout(() => {
    saveDraft(form);
    htmx.trigger(preview, "refresh");
  }, 250);
});
for (const event of ["change", "submit"]) form.addEventListener(event, () => saveDraft(form));
