// Keeps a form's values in the page's history entry, so that Back and a reload bring all of them back.
// A browser's own memory leaves out the hidden fields, which hold the uploads.

const NOT_KEPT = ["csrfmiddlewaretoken", "key"];
const controlsOf = (form) => [...form.elements].filter(({ name }) => name && !NOT_KEPT.includes(name));
const isTicked = ({ type }) => type === "checkbox" || type === "radio";

export function saveDraft(form) {
  const given = controlsOf(form).filter((control) => !isTicked(control) || control.checked);
  history.replaceState({ draft: Object.fromEntries(given.map(({ name, value }) => [name, value])) }, "");
}

export function restoreDraft(form) {
  const draft = history.state?.draft;
  for (const control of draft ? controlsOf(form) : []) {
    if (isTicked(control)) control.checked = draft[control.name] === control.value;
    else control.value = draft[control.name] ?? "";
    if (isTicked(control) ? control.checked : control.value) control.closest("details")?.toggleAttribute("open", true);
  }
}
