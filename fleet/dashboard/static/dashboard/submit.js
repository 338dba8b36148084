// The submit form's live preview and its data set upload.

const [form, preview, file, status, send] = ["submit", "preview", "dataset-file", "upload-status", "send"].map((id) =>
  document.getElementById(id),
);

let typing;
form.addEventListener("input", () => {
  clearTimeout(typing);
  typing = setTimeout(() => htmx.trigger(preview, "refresh"), 250);
});

// XMLHttpRequest, because fetch can't tell how far an upload has got.
file.addEventListener("change", () => {
  const [chosen] = file.files;
  if (!chosen) return;
  const request = new XMLHttpRequest();
  request.open("POST", "/api/v1/uploads");
  request.setRequestHeader("X-Requested-With", "gpufleet");
  request.setRequestHeader("Content-Type", "application/octet-stream");
  request.responseType = "json";
  request.upload.onprogress = ({ loaded, total }) => (status.textContent = `Uploading: ${Math.round((100 * loaded) / total)}%`);
  request.onloadend = () => {
    send.disabled = false;
    const stored = request.status === 201;
    if (stored) form.elements.dataset.value = request.response.ref;
    form.elements.format.value = /\.(txt|md)$/i.test(chosen.name) ? "text" : "";
    status.textContent = stored ? `Uploaded ${chosen.name}.` : (request.response?.detail ?? "The upload broke off. Try again.");
  };
  send.disabled = true;
  request.send(chosen);
});
