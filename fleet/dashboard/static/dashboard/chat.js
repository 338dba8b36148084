// A chat with an adapter and its base, side by side, through /openai/v1. Each side sees only its own answers.
import { call } from "./forms.js";

const form = document.getElementById("chat");
const [turns, status] = ["chat-turns", "chat-status"].map((id) => document.getElementById(id));
const { adapter, base } = form.dataset;
const sides = [
  { model: base, label: "Base model", messages: [] },
  { model: `adapter-${adapter}`, label: "With the adapter", messages: [] },
];
const made = (tag, fields) => Object.assign(document.createElement(tag), fields);
// In characters. A limit in tokens would have to know how much of the context is left.
const LONGEST_ANSWER = 1500;
let running = null;

async function* piecesOf(reader) {
  for (let [rest, read] = ["", null]; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((one) => one.startsWith("data: {"))) {
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      const [choice] = event.choices;
      yield { text: choice?.delta.content ?? "", isCut: choice?.finish_reason === "length" };
    }
  }
}

async function ask(side, question, box, signal) {
  const messages = [...side.messages, { role: "user", content: question }];
  const answer = await fetch("/openai/v1/chat/completions", {
    method: "POST",
    headers: { "X-Requested-With": "gpufleet", "Content-Type": "application/json" },
    // Greedily, so that only the adapter differs.
    body: JSON.stringify({ model: side.model, messages, temperature: 0, stream: true }),
    signal,
  });
  if (!answer.ok) throw new Error((await answer.json()).error.message);
  status.replaceChildren();
  const reader = answer.body.pipeThrough(new TextDecoderStream()).getReader();
  for await (const { text, isCut } of piecesOf(reader)) {
    box.textContent += text;
    if (!isCut && box.textContent.length < LONGEST_ANSWER) continue;
    box.after(made("small", { textContent: "Cut off at its length limit." }));
    break;
  }
  await reader.cancel();
  return [...messages, { role: "assistant", content: box.textContent }];
}

async function send(question, signal) {
  const [server] = (await call("POST", "/model-servers", { adapters: [adapter] })).items;
  if (!server.service.ready) status.replaceChildren("Waiting for its model server, ", made("a", { href: `/jobs/${server.id}`, textContent: `job ${server.id}` }), "…");
  const [turn, pair] = [made("article", { className: "try" }), made("div", { className: "pair" })];
  const boxes = sides.map(({ label }) => {
    const side = pair.appendChild(made("div"));
    side.append(made("small", { textContent: label }));
    return side.appendChild(made("p", { className: "prose" }));
  });
  turn.appendChild(made("p", { className: "prose" })).append(made("b", { textContent: question }));
  turns.appendChild(turn).append(pair);
  const chats = await Promise.all(sides.map((side, at) => ask(side, question, boxes[at], signal))).catch((error) => {
    turn.remove();
    throw error;
  });
  sides.forEach((side, at) => (side.messages = chats[at]));
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  if (running) return;
  const { message, send: button } = form.elements;
  const question = message.value;
  [running, button.disabled] = [new AbortController(), true];
  status.replaceChildren();
  try {
    await send(question, running.signal);
    if (message.value === question) message.value = "";
  } catch (error) {
    status.textContent = error.name === "AbortError" ? "" : error.message.replaceAll("`", "");
  }
  running.abort();
  [running, button.disabled] = [null, false];
});

form.addEventListener("reset", () => {
  running?.abort();
  turns.replaceChildren();
  sides.forEach((side) => (side.messages = []));
});
