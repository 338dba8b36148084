// The fleet page's filters apply as they are picked, and only those in use go into the address.

document.addEventListener("change", ({ target }) => {
  if (target.matches("#node-filters :is(select, [type=checkbox])")) target.form.requestSubmit();
});

document.addEventListener("formdata", ({ formData }) => {
  for (const [name, value] of [...formData]) if (!value) formData.delete(name);
});

// After Back, a page from the browser's memory would show the choice that was made on leaving it.
addEventListener("pageshow", ({ persisted }) => persisted && document.getElementById("node-filters")?.reset());
