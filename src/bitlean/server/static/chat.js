// The chat: streaming, reasoning and speed.

import { call, element, events } from "./api.js";

const form = document.querySelector("#generate form");
const fields = form.elements;
const turns = document.querySelector("#turns");
let messages = [];
let running = null; // the AbortController of the reply under way

export function clearChat() {
  running?.abort();
  messages = [];
  turns.replaceChildren();
}

function setRunning(controller) {
  running = controller;
  fields.send.disabled = Boolean(controller);
  fields.stop.disabled = !controller;
  turns.setAttribute("aria-busy", Boolean(controller));
}

function request(model, asked) {
  const system = fields.system.value ? [{ role: "system", content: fields.system.value }] : [];
  return {
    model,
    messages: [...system, ...messages, asked],
    temperature: fields.temperature.value === "" ? null : Number(fields.temperature.value),
    reasoning_effort: fields.effort.value || null,
    stream: true,
    stream_options: { include_usage: true },
  };
}

// The assistant's turn, which grows as the reply comes.
function newTurn() {
  const reasoning = element("p", { className: "text" });
  const summary = element("summary", {}, "Reasoning");
  const details = element("details", { hidden: true, open: true }, summary, reasoning);
  const text = element("p", { className: "text" });
  const speed = element("small", {}, "Reading the prompt…");
  const item = element("li", { className: "assistant" }, details, text, speed);
  return { item, details, reasoning, text, speed };
}

async function follow(response, turn, began) {
  let first, ending;
  for await (const { choices: [choice], usage } of events(response)) {
    const wasAtEnd = form.getBoundingClientRect().top < innerHeight;
    first ??= performance.now();
    ending ??= choice?.finish_reason;
    turn.reasoning.append(choice?.delta.reasoning ?? "");
    turn.details.hidden &&= !choice?.delta.reasoning;
    turn.text.append(choice?.delta.content ?? "");
    turn.speed.textContent = usage ? describe(usage, began, first, ending) : "Writing…";
    if (wasAtEnd) fields.send.scrollIntoView({ block: "nearest" });
  }
}

function describe({ completion_tokens: count }, began, first, ending) {
  const rate = (1000 * (count - 1)) / Math.max(performance.now() - first, 1);
  const wait = ((first - began) / 1000).toFixed(2);
  const cut = ending === "length" ? ". The context is full" : "";
  return `${count} tokens, ${rate.toFixed(1)} tokens/s, the first after ${wait} s${cut}`;
}

export async function send(model) {
  if (running) return;
  const asked = { role: "user", content: fields.text.value };
  const shown = element("li", { className: "user text" }, asked.content);
  const turn = newTurn();
  const chat = messages; // which a new chat leaves behind
  turns.append(shown, turn.item);
  fields.text.value = "";
  fields.text.focus();
  setRunning(new AbortController());
  try {
    const began = performance.now();
    await follow(await call("v1/chat/completions", request(model, asked), running.signal), turn, began);
  } catch (error) {
    if (error.name !== "AbortError") {
      // The message goes back into its field, to be sent again.
      shown.remove();
      turn.item.remove();
      fields.text.value ||= asked.content;
      throw error;
    }
    turn.speed.textContent = "Stopped";
  } finally {
    setRunning(null);
  }
  const reasoning = turn.reasoning.textContent;
  chat.push(asked, { role: "assistant", content: turn.text.textContent, reasoning });
}

fields.stop.addEventListener("click", () => running?.abort());
fields.clear.addEventListener("click", clearChat);
form.addEventListener("keydown", (event) => {
  if (event.key === "Escape") running?.abort();
  if (event.target === fields.text && event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    form.requestSubmit();
  }
});
