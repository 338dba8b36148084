// "Start at": a date and time in the reader's zone, which the hidden `start_at` holds as ISO 8601.

const two = (number) => String(number).padStart(2, "0");
const wallClock = (date) => new Date(date - date.getTimezoneOffset() * 60000).toISOString().slice(0, 16);

function withOffset(date) {
  const minutes = Math.abs(date.getTimezoneOffset());
  return `${wallClock(date)}${date.getTimezoneOffset() > 0 ? "-" : "+"}${two(Math.floor(minutes / 60))}:${two(minutes % 60)}`;
}

export function setUpStartTime(form) {
  const [picker, sent] = [document.getElementById("id_start_at"), form.querySelector("[name=start_at]")];
  document.getElementById("start-zone").textContent = Intl.DateTimeFormat().resolvedOptions().timeZone;

  function show(time) {
    const date = new Date(time);
    picker.value = isNaN(date) ? "" : wallClock(date);
    picker.setCustomValidity("");
    // A time with its own zone stays as it is: the picker has no seconds, and some hours come twice.
    sent.value = isNaN(date) ? "" : /(Z|[+-]\d\d:\d\d)$/.test(time) ? time : withOffset(date);
  }

  picker.addEventListener("input", () => {
    const date = new Date(picker.value);
    const isSkipped = !isNaN(date) && wallClock(date) !== picker.value;
    picker.setCustomValidity(isSkipped ? "The clocks skip this time. Pick one an hour earlier or later." : "");
    sent.value = isNaN(date) ? "" : withOffset(date);
  });
  form.addEventListener("click", ({ target }) => {
    if (!target.matches("#start-clear, [data-start-at]")) return;
    show(target.dataset.startAt ?? "");
    sent.dispatchEvent(new Event("input", { bubbles: true }));
  });
  show(sent.value);
}
