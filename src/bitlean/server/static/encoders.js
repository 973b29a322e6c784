// Labels, entities, answers and ranking. Each takes a model and a form's values, and gives elements.

import { call, element } from "./api.js";

const post = async (path, body) => (await call(path, body)).json();

function scores(rows) {
  const item = ({ label, score }) =>
    element(
      "li",
      {},
      element("span", { className: "text" }, label),
      element("meter", { value: score, ariaHidden: "true" }),
      element("span", {}, score.toFixed(3)),
    );
  return element("ol", { className: "scores" }, ...rows.map(item));
}

function marked(text, spans) {
  const characters = [...text]; // the server counts these, and not UTF-16's units
  const slice = (start, end) => characters.slice(start, end).join("");
  const whole = element("p", { className: "text" });
  let done = 0;
  for (const { start, end, label, score } of spans) {
    const note = element("small", {}, `${label} ${score.toFixed(2)}`);
    whole.append(slice(done, start), element("mark", {}, slice(start, end), note));
    done = end;
  }
  whole.append(slice(done));
  return whole;
}

export async function predict(model, { text }) {
  return scores(await post("predict", { model, inputs: text }));
}

export async function tag(model, { text }) {
  const entities = await post("tag", { model, inputs: text });
  return entities.length ? marked(text, entities) : element("p", {}, "No entities were found.");
}

export async function answer(model, { question, text }) {
  const found = await post("answer", { model, question, context: text });
  return marked(text, [{ ...found, label: "answer" }]);
}

function ranking(scoresOf) {
  return async (model, { query, text }) => {
    const texts = text.split(/\r?\n/).filter((line) => line.trim());
    const rows = (await scoresOf(model, query, texts)).map((score, i) => ({ label: texts[i], score }));
    return scores(rows.sort((a, b) => b.score - a.score));
  };
}

export const rerank = ranking(async (model, query, texts) => {
  const ranked = await post("rerank", { model, query, texts });
  return ranked.sort((a, b) => a.index - b.index).map((one) => one.score);
});

export const embed = ranking((model, query, texts) =>
  post("similarity", { model, inputs: { source_sentence: query, sentences: texts } }),
);

export const embed_sparse = ranking(async (model, query, texts) => {
  const [first, ...others] = await post("embed_sparse", { model, inputs: [query, ...texts] });
  const weights = new Map(first.map(({ index, value }) => [index, value]));
  return others.map((one) => one.reduce((sum, { index, value }) => sum + value * (weights.get(index) ?? 0), 0));
});
