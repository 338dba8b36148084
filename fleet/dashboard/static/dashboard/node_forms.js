// The forms that operate nodes: each acts once however often it is clicked, and the list's says what it will do.

let leaving = false;
addEventListener("pageshow", () => (leaving = false));
// On the window, so that it runs after a confirmation that was refused.
addEventListener("submit", (event) => {
  if (event.defaultPrevented || event.target.method !== "post") return;
  if (leaving) event.preventDefault();
  leaving = true;
  setTimeout(() => (leaving = false), 10000); // The person may stop the load.
});

const form = document.getElementById("many");
const apply = document.getElementById("many-apply");

function describe() {
  const boxes = [...form.querySelectorAll("[name=nodes]")];
  const names = boxes.filter((box) => box.checked).map((box) => box.value);
  const { value, dataset } = form.querySelector("[name=action]:checked");
  for (const part of form.querySelectorAll("[data-for]")) part.hidden = !part.dataset.for.split(" ").includes(value);
  form.elements.value.placeholder = form.elements.setting.selectedOptions[0].dataset.example;
  const all = document.getElementById("tick-all");
  [all.checked, all.indeterminate] = [names.length === boxes.length, names.length > 0 && names.length < boxes.length];
  apply.disabled = !names.length;
  apply.textContent = names.length ? dataset.verb.replace("{}", names.length > 1 ? `${names.length} nodes` : names[0]) : "Tick nodes below";
  if (dataset.ask) form.dataset.confirm = `${apply.textContent}? ${dataset.ask}`;
  else delete form.dataset.confirm;
}

if (apply) {
  form.addEventListener("change", ({ target }) => {
    if (target.id === "tick-all") for (const box of form.querySelectorAll("[name=nodes]")) box.checked = target.checked;
    describe();
  });
  // After Back, the browser restores the ticks without a change event.
  addEventListener("pageshow", () => setTimeout(describe));
  describe();
}
