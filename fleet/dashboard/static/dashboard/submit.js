// The submit form's live preview and its uploads.
import { pack } from "./folder.js";

const [form, preview, send] = ["submit", "preview", "send"].map((id) => document.getElementById(id));
const fields = form.elements;
let [typing, uploading] = [null, 0];

function previewSoon() {
  clearTimeout(typing);
  typing = setTimeout(() => htmx.trigger(preview, "refresh"), 250);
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

/** `take` uploads what was picked, and returns what to say of it. */
function onPick(id, statusId, take) {
  const [input, status] = [id, statusId].map((one) => document.getElementById(one));
  input.addEventListener("change", async () => {
    if (!input.files.length) return;
    send.disabled = ++uploading > 0;
    status.className = "";
    status.textContent = await take(input.files, status).catch((error) => (status.className = "problem") && error.message);
    send.disabled = --uploading > 0;
    previewSoon();
  });
}

onPick("dataset-file", "upload-status", async ([file], status) => {
  fields.dataset.value = await upload(file, status);
  fields.format.value = /\.(txt|md)$/i.test(file.name) ? "text" : "";
  return `Uploaded ${file.name}.`;
});

onPick("code-folder", "code-status", async (picked, status) => {
  fields.code.value = fields.git.value = "";
  const { archive, paths, git } = await pack(picked);
  fields.code.value = await upload(archive, status);
  fields.git.value = git ? JSON.stringify(git) : "";
  return `Frozen: ${paths.length} of ${picked.length} files${git ? `, at commit ${git.commit.slice(0, 10)}` : ""}.`;
});

form.addEventListener("input", previewSoon);
