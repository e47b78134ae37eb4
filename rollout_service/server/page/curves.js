// The charts of the whole run, and what is marked in them.
import { Chart } from "./chart.js";
import { addressOf, byId, counted, element, link, number, percent, setText } from "./dom.js";

const mean = (value) => number(value, 6);
// Each chart's series come from the columns of `steps` that a pattern matches. Its group, if any, is their label.
const CHARTS = [
  ["Reward", mean, { "before filtering": /^reward_before_filter$/, "after filtering": /^reward_after_filter$/ }],
  ["Acceptance rate", percent, { "all groups": /^acceptance_rate$/ }],
  ["Samples with an error", percent, { all: /^episode_errors$/, cause: /^episode_errors\/(.*)$/ }, (series) => series.size > 1],
  ["Named scores, before filtering", mean, { score: /^score\/(.*)\/before_filter$/s }],
  ["Reward by set, before filtering", mean, { set: /^set\/(.*)\/reward_before_filter$/s }, (series) => series.size > 1],
  ["Response tokens", mean, { delivered: /^mean_response_tokens$/, rejected: /^mean_rejected_response_tokens$/ }],
  ["Tokens in repeated prefixes", percent, { delivered: /^repeated_tokens$/ }],
  ["Cut off", percent, { "before filtering": /^truncated_before_filter$/, "after filtering": /^truncated_after_filter$/ }],
  ["Entropy estimate", mean, { "nats a token": /^entropy$/ }],
  ["Turns", mean, { mean: /^mean_turns$/ }, (series) => series.get("mean").some((turns) => turns > 1)],
  ["Staleness in steps", mean, { mean: /^mean_staleness$/, most: /^max_staleness$/ }],
  ["Trainer's wait", (value) => number(value, 3), { seconds: /^trainer_wait_seconds$/ }],
];
const CHANGE_WORDS = {
  weight: ({ source, value }) => `weight of ${source} ${number(value)}`,
  max_new_tokens: ({ source, value }) => `max_new_tokens of ${source} ${value}`,
  add_rows: ({ value, first_prompt_id: first }) => `added ${counted(value, "row")} from ${first} on`,
  add_engine: ({ value }) => `added engine ${value}`,
  drain_engine: ({ value }) => `drained engine ${value}`,
};
const charts = new Map();
let listedMarks = "";

/** The steps that have not been rewound, in order. */
export const currentSteps = ({ steps }) => steps.step.filter((_, row) => !steps.rewound[row]);

export function showCurves(curves) {
  const { steps } = curves;
  const evaluations = curves.evaluations.filter((each) => !each.rewound);
  const rowOf = new Map(steps.step.flatMap((step, row) => (steps.rewound[row] ? [] : [[step, row]])));
  const xs = [...new Set([...rowOf.keys(), ...evaluations.map((each) => each.version)])].sort((a, b) => a - b);
  const marks = marksOf(curves);
  CHARTS.forEach(([title, format, patterns, isWorthShowing = () => true], order) => {
    const series = new Map();
    for (const [label, pattern] of Object.entries(patterns)) {
      for (const [name, values] of Object.entries(steps)) {
        const match = name.match(pattern);
        if (match) series.set(match[1] ?? label, xs.map((step) => values[rowOf.get(step)] ?? null));
      }
    }
    if (title === "Reward") addEvaluations(series, xs, evaluations);
    if (title === "Samples with an error") fillInZeros(series);
    if (charts.has(title) || (series.size && isWorthShowing(series))) chartOf(title, format, order).show(xs, series, marks);
  });
  listMarks(marks, curves.changes);
}

function chartOf(title, format, order) {
  if (!charts.has(title)) {
    charts.set(title, new Chart(title, format, (step) => (location.hash = addressOf({ step }))));
    byId("charts").appendChild(charts.get(title).node).style.order = order;
  }
  return charts.get(title);
}

/** A step has no share for a cause that none of its samples had, and the line would bridge that gap. */
function fillInZeros(series) {
  const all = series.get("all");
  for (const [name, shares] of series) series.set(name, shares.map((share, row) => share ?? (all[row] === null ? null : 0)));
}

function addEvaluations(series, xs, evaluations) {
  for (const name of new Set(evaluations.map((each) => each.name))) {
    const rewards = new Map(evaluations.filter((each) => each.name === name).map((each) => [each.version, each.mean_reward]));
    series.set(`evaluation ${name}`, xs.map((version) => rewards.get(version) ?? null));
  }
}

/** A history without `skipped` has figures over the scored prompts alone. */
function unscoredOf({ failed, skipped, episode_errors: errors }) {
  const prompts = skipped === null ? `${failed} failed and left out` : `${failed} failed, ${skipped} skipped`;
  return errors ? `${prompts}, ${counted(errors, "sample")} with an error` : prompts;
}

/** An evaluation's figure, and its numbers of prompts. */
export function resultOf(evaluation) {
  const figure = evaluation.mean_reward === null ? "no figure" : mean(evaluation.mean_reward);
  return `${figure}. ${counted(evaluation.prompts, "prompt")} scored, ${unscoredOf(evaluation)}.`;
}

/** A change may have a row for each set. */
function changeMarks(changes) {
  return [...new Set(changes.map((row) => row.number))].map((each) => {
    const rows = changes.filter((row) => row.number === each);
    const { step, time } = rows[0];
    const what = rows.map((row) => CHANGE_WORDS[row.kind](row)).join(", ");
    const words = `Change ${each} at step ${step}, ${new Date(time).toLocaleString()}: ${what}.`;
    return { kind: "change", step, words, fields: { step } };
  });
}

function marksOf({ steps, evaluations, changes }) {
  const marks = changeMarks(changes);
  steps.step.forEach((step, row) => {
    const lineage = steps.lineage[row];
    if (row && steps.restarts[row] !== steps.restarts[row - 1]) {
      marks.push({ kind: "restart", step, words: `Restarted before step ${step}.`, fields: { step, lineage } });
    }
    const followsItsLike = row && steps.rewound[row - 1] && steps.lineage[row - 1] === lineage;
    if (steps.rewound[row] && !followsItsLike) {
      const last = steps.step[steps.lineage.lastIndexOf(lineage)];
      const words = `Rewound to step ${step}, which abandoned ${counted(last - step + 1, "step")}.`;
      marks.push({ kind: "rewind", step, words, fields: { step, lineage } });
    } else if (row && lineage !== steps.lineage[row - 1] && !steps.rewound[row - 1]) {
      marks.push({ kind: "rewind", step, words: `Rewound to step ${step}.`, fields: { step } });
    }
  });
  for (const evaluation of evaluations.filter((each) => !each.rewound)) {
    const { name, version: step, lineage, failed, skipped } = evaluation;
    const words = `Evaluated ${name} at version ${step}: ${resultOf(evaluation)}`;
    const remark = failed || skipped || evaluation.episode_errors ? ` (${unscoredOf(evaluation)})` : "";
    marks.push({ kind: "evaluation", step, words, fields: { step, lineage, evaluation: name }, series: `evaluation ${name}`, remark });
  }
  return marks.sort((a, b) => a.step - b.step);
}

function listMarks(marks, changes) {
  const [summary, list] = byId("marks").children;
  const count = (kind) => counted(marks.filter((mark) => mark.kind === kind).length, kind);
  byId("marks").hidden = !marks.length;
  const changed = changes.length ? `, ${changes[0].number > 1 ? "the last " : ""}${count("change")} (ticks at the top)` : "";
  setText(summary, `Marked: ${count("restart")} (dotted), ${count("rewind")} (dashed), ${count("evaluation")} (ticks)${changed}`);
  if (listedMarks === JSON.stringify(marks)) return;
  listedMarks = JSON.stringify(marks);
  const old = new Map([...list.children].map((row) => [row.textContent, row]));
  const rows = marks.map(({ words, fields }) => old.get(words) ?? element("li", link(words, fields)));
  for (const row of old.values()) if (!rows.includes(row)) row.remove();
  rows.forEach((row, index) => list.children[index] === row || list.insertBefore(row, list.children[index] ?? null));
}
