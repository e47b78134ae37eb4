// One group, whole: its prompt, the right answer, and each sample with its turns.
import { get } from "./api.js";
import { counted, element, link, number } from "./dom.js";

const ENDING_CHARACTERS = 120;
const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value, null, 2));
const partText = (part) => (part?.type === "image" ? "<image>" : asText(part?.text ?? part));
const contentText = (content) => (Array.isArray(content) ? content.map(partText).join("") : asText(content));

export const fateOf = ({ fate, reason, surplus }) =>
  element("span", [fate, reason && `: ${reason}`, surplus && ", surplus"], { className: `fate ${fate}` });

/** The view that a link to a group or a sample opens. */
export async function groupView(fields) {
  const { step, lineage, evaluation } = fields;
  const whole = await get("group", fields);
  const where = evaluation ? `${evaluation} at version ${step}` : `step ${step}`;
  const heading = element("h2", [`Group ${fields.group} of `, link(where, { step, lineage, evaluation })]);
  return [heading, whole && element("p", [fateOf(whole), ` ${whole.prompt_id}`]), ...groupParts(whole, fields)];
}

/** `fields.sample` is the one to open. */
export function groupParts(whole, { evaluation, sample: opened }) {
  if (!whole) return [element("p", "The history does not have this group. Old samples are thinned out.")];
  const fields = { step: whole.step, lineage: whole.lineage, evaluation, group: whole.group_id };
  const links = [link("Link to this group", fields), !evaluation && link("Follow this prompt", { prompt: whole.prompt_id })];
  const samples = whole.samples.map((sample) => sampleRow(sample, fields, String(sample.sample) === opened));
  return [
    element("nav", links),
    whole.cause && turn("cause", whole.cause, "bad"),
    ...promptParts(whole),
    whole.metadata && whole.metadata !== "{}" && turn("metadata", whole.metadata),
    ...samples,
  ];
}

export function promptParts({ prompt, answer }) {
  const parts = typeof prompt === "string" ? [turn("prompt", prompt)] : prompt.map(messageTurn);
  return [...parts, answer !== null && turn("right answer", answer, "answer")];
}

function turn(role, text, className = "") {
  return element("div", [element("h3", role), element("pre", text)], { className: `turn ${className}` });
}

function messageTurn({ role, content, reasoning_content: reasoning, tool_calls: calls }) {
  const node = turn(asText(role), contentText(content ?? ""), role === "assistant" ? "model" : "");
  if (reasoning) node.firstChild.after(element("pre", asText(reasoning), { className: "quiet" }));
  for (const call of [calls ?? []].flat()) {
    const { name, arguments: given } = call?.function ?? {};
    node.append(element("pre", name ? `calls ${name} with ${asText(given)}` : asText(call), { className: "call" }));
  }
  return node;
}

function sampleRow(sample, fields, open) {
  const tokens = counted(sample.response_tokens, "token") + (sample.finish_reason === "length" ? ", cut off" : "");
  const ending = sample.text.length > ENDING_CHARACTERS ? `...${sample.text.slice(-ENDING_CHARACTERS)}` : sample.text;
  const reward = element("b", sample.reward === null ? "not scored" : `reward ${number(sample.reward)}`);
  const error = sample.notes?.error ? element("span", `${sample.notes.error.split("\n")[0].slice(0, ENDING_CHARACTERS)} `, { className: "bad" }) : null;
  const summary = element("summary", [reward, `, ${tokens} `, error, element("code", ending, { className: "quiet" })]);
  const row = element("details", summary, { className: "sample", open });
  const fill = () => row.append(element("div", sampleParts(sample, fields), { className: "inside" }));
  if (open) fill();
  else row.addEventListener("toggle", fill, { once: true }); // 32,000 tokens take a while to lay out
  return row;
}

function sampleParts(sample, fields) {
  const { oldest_version: oldest, newest_version: newest } = sample;
  const facts = Object.entries(sample.scores).map(([name, value]) => `${name} ${number(value)}`);
  if (sample.turn_rewards) facts.push(`rewards by turn ${sample.turn_rewards.map((each) => number(each)).join(", ")}`);
  if (sample.advantage !== null) facts.push(`advantage ${number(sample.advantage, 4)}`);
  if (sample.turn_advantages) facts.push(`advantages by turn ${sample.turn_advantages.map((each) => number(each, 4)).join(", ")}`);
  if (oldest !== null) facts.push(oldest === newest ? `version ${oldest}` : `versions ${oldest} to ${newest}`);
  const notes = Object.entries(sample.notes ?? {}).map(([name, text]) => (name === "error" ? turn(name, text, "bad") : turn(`note: ${name}`, text)));
  const turns = sample.messages?.map(messageTurn) ?? [turn("response", sample.text, "model")];
  const tokens = sample.messages && element("details", [element("summary", "As the model saw it"), element("pre", sample.text)]);
  const head = [`${facts.join(" · ")} `, link("Link to this sample", { ...fields, sample: sample.sample })];
  return [element("p", head, { className: "scores" }), ...notes, ...turns, tokens];
}
