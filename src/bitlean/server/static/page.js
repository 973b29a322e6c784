// Lists the models, and shows the form of the chosen one's task.

import { call, element, useKey } from "./api.js";
import { clearChat, send } from "./chat.js";
import * as encoders from "./encoders.js";

const choice = document.querySelector("#model");
const unlock = document.querySelector("#unlock");
const error = document.querySelector("#error");
const sections = document.querySelectorAll("section");

const task = () => choice.selectedOptions[0].dataset.task;

async function reporting(work) {
  error.textContent = "";
  try {
    await work();
  } catch (failure) {
    const isFirstAsking = failure.status === 401 && unlock.hidden;
    error.textContent = isFirstAsking ? "" : failure.status === 401 ? "That key is wrong." : failure.message;
    if (failure.status === 401) {
      unlock.hidden = false;
      unlock.elements.key.select();
      unlock.elements.key.focus();
    }
  }
}

function onSubmit(form, work) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    reporting(() => work(Object.fromEntries(new FormData(form))));
  });
}

function showTask() {
  // An embedder is tried by ranking with it.
  const shown = task().startsWith("embed") ? "rerank" : task();
  for (const section of sections) {
    section.hidden = section.id !== shown;
    section.querySelector(".result")?.replaceChildren();
  }
  error.textContent = "";
  clearChat();
}

async function listModels() {
  const { data } = await (await call("v1/models")).json();
  choice.replaceChildren();
  for (const { id, tasks: [own] } of data) {
    choice.append(element("option", { value: id }, `${id} (${own})`));
    choice.lastChild.dataset.task = own;
  }
  unlock.hidden = true;
  document.querySelector("#choice").hidden = false;
  showTask();
  document.querySelector("section:not([hidden]) :is(input, textarea)").focus();
}

for (const section of sections) {
  onSubmit(section.querySelector("form"), async (values) => {
    const model = choice.value;
    if (task() === "generate") return send(model);
    const result = await encoders[task()](model, values);
    if (model === choice.value) section.querySelector(".result").replaceChildren(result);
  });
}
onSubmit(unlock, ({ key }) => {
  useKey(key);
  return listModels();
});
choice.addEventListener("change", showTask);
reporting(listModels);
