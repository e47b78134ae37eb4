// All prompts, the hardest first, and one prompt through the run.
import { get } from "./api.js";
import { Chart } from "./chart.js";
import { addressOf, counted, element, link, number, pager, percent, table } from "./dom.js";
import { fateOf, promptParts } from "./group.js";

export async function promptsView(fields) {
  const { offset, pass_score: passScore } = fields;
  const listing = await get("prompts", { offset, pass_score: passScore });
  const { prompts, total, scores, never_solved: unsolved, page_rows: pageRows } = listing;
  const rows = prompts.map((each) => [
    link(each.prompt_id, { prompt: each.prompt_id }),
    each.visits,
    percent(each.pass_rate),
    number(each.mean_reward, 6),
  ]);
  const tested = passScore ? `the score ${passScore} at` : "a reward of";
  const count = `${counted(total, "prompt")} scored, ${unsolved} never solved. A sample passes with ${tested} 1 or more.`;
  const others = ["", ...scores].filter((name) => name !== (passScore ?? ""));
  const choices = others.map((name) => link(`Pass by ${name || "reward"}`, { ...fields, offset: null, pass_score: name }));
  return [
    element("h2", "Prompts, the hardest first"),
    element("nav", choices),
    element("p", count, { id: "count", className: "quiet" }),
    table(["Prompt", "Visits", "Pass rate", "Mean reward"], rows),
    pager(fields, total, pageRows),
  ];
}

export async function promptView({ prompt: id }) {
  const whole = await get("prompt", { prompt: id });
  const rows = whole.visits.map((visit) => [
    [link(`Step ${visit.step}`, fieldsOf(visit)), visit.rewound && ", rewound"],
    fateOf({ ...visit, reason: visit.rejected_for }),
    visit.rewards.map((reward) => number(reward)).join(" "),
  ]);
  return [
    element("h2", `Prompt ${id}`),
    ...(whole.prompt === null ? [] : promptParts(whole)),
    rewardChart(whole.visits.filter((visit) => visit.rewards.length && !visit.rewound)),
    rows.length ? table(["Visit", "Fate", "Rewards"], rows) : element("p", "The history has no visit of this prompt."),
  ];
}

const fieldsOf = ({ step, lineage, group_id: group }) => ({ step, lineage, group });

function rewardChart(visits) {
  const steps = [...new Set(visits.map((visit) => visit.step))].sort((a, b) => a - b);
  if (steps.length < 2) return null;
  const at = (step) => visits.filter((visit) => visit.step === step);
  const mean = (values) => values.reduce((sum, value) => sum + value) / values.length;
  const chart = new Chart("This prompt's reward", (value) => number(value, 6), (step) => {
    location.hash = addressOf(fieldsOf(at(step)[0]));
  });
  chart.show(steps, new Map([["mean", steps.map((step) => mean(at(step).flatMap((visit) => visit.rewards)))]]));
  return chart.node;
}
