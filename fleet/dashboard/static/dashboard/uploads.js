// The submit form's uploads. What the page says of each comes from the hidden fields that are sent.
import { pack } from "./folder.js";

// In place of a ref until the upload has arrived. The server refuses it, so no job goes without its files.
const UNSENT = "unsent";
let uploading = 0;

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

const changed = (field) => field.dispatchEvent(new Event("input", { bubbles: true }));
const say = (status, textContent, isProblem) => Object.assign(status, { textContent, className: isProblem ? "problem" : "" });

/** `take` uploads what was picked. Until it is done, Submit and the `others` are off. */
function onPick(input, status, take, ...others) {
  input.addEventListener("change", async () => {
    const picked = [...input.files];
    if (!picked.length) return;
    // Otherwise, picking a corrected file of the same name would count as no change.
    input.value = "";
    const wait = (step) => {
      document.getElementById("send").disabled = (uploading += step) > 0;
      for (const control of [input, ...others]) control.disabled = step > 0;
    };
    wait(1);
    await take(picked).catch((error) => say(status, error.message, true));
    wait(-1);
  });
}

/** A field shows its uploads by name. The hidden `uploads` has, for each field, the ref of each name. */
function setUpFiles(fields, box) {
  const name = box.dataset.upload;
  const [field, status] = [fields[name], box.querySelector("[role=status]")];
  const uploads = () => JSON.parse(fields.uploads.value || "{}") ?? {};
  function show() {
    const refs = uploads()[name] ?? {};
    const names = field.value.split("\n").map((line) => line.trim()).filter((line) => Object.hasOwn(refs, line));
    const unsent = names.filter((one) => refs[one] === UNSENT);
    if (unsent.length) say(status, `Not uploaded: ${unsent.join(", ")}.`, true);
    else say(status, names.length ? `Uploaded ${names.join(", ")}.` : "");
  }
  onPick(box.querySelector("[type=file]"), status, async (picked) => {
    const files = new Map(picked.map((file) => [file.name.replace(/\s/g, " ").trim(), file]));
    const refs = new Map([...files.keys()].map((one) => [one, UNSENT]));
    const remember = () => {
      fields.uploads.value = JSON.stringify({ ...uploads(), [name]: Object.fromEntries(refs) });
      changed(field);
    };
    field.value = [...files.keys()].join("\n");
    remember();
    for (const [one, file] of files) {
      say(status, "Uploading…");
      refs.set(one, await upload(file, status));
      remember();
    }
  });
  field.addEventListener("input", show);
  show();
}

function setUpFolder(fields) {
  const [status, detach] = ["code-status", "code-detach"].map((id) => document.getElementById(id));
  function show() {
    const none = "No folder is attached. One that you pick is frozen as it is then, less what .gitignore and .gpufleetignore list.";
    say(status, fields.code.value ? fields.code_note.value || status.dataset.cloned : none, fields.code.value === UNSENT);
    detach.hidden = !fields.code.value;
  }
  function attach(ref, note = "", git = null) {
    [fields.code.value, fields.code_note.value, fields.git.value] = [ref, note, git ? JSON.stringify(git) : ""];
    show();
    changed(fields.code);
  }
  async function take(picked) {
    const folder = picked[0].webkitRelativePath.split("/")[0];
    attach(UNSENT, `${folder} is not uploaded. Pick it again, or press Remove.`);
    say(status, `Packing ${folder}…`);
    const { archive, paths, git } = await pack(picked);
    const time = new Date().toLocaleTimeString([], { timeStyle: "short" });
    const files = `${paths.length} of ${picked.length} file${picked.length === 1 ? "" : "s"}${git ? `, at commit ${git.commit.slice(0, 10)}` : ""}`;
    attach(await upload(archive, status), `Frozen: ${files}. This is ${folder} as it was at ${time}; pick it again to send later changes.`, git);
  }
  onPick(document.getElementById("code-folder"), status, take, detach);
  detach.addEventListener("click", () => attach(""));
  show();
}

export function setUpUploads(form) {
  form.querySelectorAll("[data-upload]").forEach((box) => setUpFiles(form.elements, box));
  setUpFolder(form.elements);
}
