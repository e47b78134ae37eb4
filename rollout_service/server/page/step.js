// A step's groups, or an evaluation's, and the filters for them.
import { get } from "./api.js";
import { resultOf } from "./curves.js";
import { addressOf, counted, element, link, number, pager, quiet } from "./dom.js";
import { fateOf, groupParts } from "./group.js";

const SAMPLE_FILTERS = ["score", "min", "max", "text"];

const KEPT_GROUPS = 32;
let listed = []; // a query for each group of the list
const kept = new Map(); // their answers, once the run has ended

const queryFor = ({ step, lineage, group_id: group }, { evaluation }) => ({ step, lineage, evaluation, group });
const fetchGroup = (query) => kept.get(JSON.stringify(query)) ?? get("group", query);

/** So that the first groups of the list can still be opened when the service has gone. */
export async function keepListedGroups() {
  for (const query of listed.slice(0, KEPT_GROUPS)) kept.set(JSON.stringify(query), await fetchGroup(query));
}

export async function stepView(fields, curves) {
  const { step, lineage, evaluation } = fields;
  const listing = await get("groups", fields);
  listed = listing.groups.map((group) => queryFor(group, fields));
  kept.clear();
  const evaluated = curves.evaluations.filter((each) => each.version === Number(step) && !each.rewound);
  const others = evaluated.map(({ name, lineage }) => link(`Evaluation ${name}`, { step, lineage, evaluation: name }));
  const isShown = (each) => each.name === evaluation && each.version === Number(step) && (lineage ? each.lineage === Number(lineage) : !each.rewound);
  const result = curves.evaluations.findLast(isShown);
  const same = { ...fields, offset: null };
  const neighbours = evaluation
    ? [link(`Step ${step}`, { step })]
    : [step > 0 && link("Previous step", { ...same, step: step - 1 }), link("Next step", { ...same, step: Number(step) + 1 })];
  return [
    element("h2", evaluation ? `Evaluation ${evaluation} at version ${step}` : `Step ${step}${stateOf(step, lineage, curves)}`),
    result ? element("p", `Mean reward: ${resultOf(result)}`, { id: "result" }) : null,
    element("nav", [...neighbours, ...others, element("button", "", { id: "newer", className: "unseen" })]),
    filters(fields, listing),
    element("p", countOf(listing), { id: "count", className: "quiet" }),
    element("div", listing.groups.map((group) => groupRow(group, fields)), { id: "groups-of-step" }),
    pager(fields, listing.matching, listing.page_rows),
  ];
}

function stateOf(step, lineage, { steps, open_step: open }) {
  const isThis = (each, row) => each === Number(step) && steps.lineage[row] === Number(lineage);
  if (steps.rewound[steps.step.findIndex(isThis)]) return ", abandoned in a rewind";
  return Number(step) === open ? ", not full: its rejected and failed groups" : "";
}

function countOf({ matching, stored, made }) {
  const thinned = made > stored ? ` The step had ${made}. The others have been thinned out, or were lost in a crash.` : "";
  if (!stored) return `No samples are stored for this step.${thinned}`;
  return `${matching === stored ? "" : `${matching} of `}${counted(stored, "group")}.${thinned}`;
}

function filters(fields, { sets, scores }) {
  const labelled = (text, control) => element("label", [quiet(text), control]);
  const input = (name, properties) => element("input", [], { name, value: fields[name] ?? "", ...properties });
  const choice = (name, any, values) => {
    const all = [...new Set([...values, fields[name] ?? ""])].filter(Boolean);
    const options = all.map((value) => element("option", value, { value, selected: value === fields[name] }));
    return element("select", [element("option", any, { value: "" }), ...options], { name });
  };
  const form = element("form", [
    labelled(fields.evaluation ? "Version" : "Step", input("step", { type: "number", min: 0, required: true })),
    labelled("Fate", choice("fate", "any", fields.evaluation ? ["evaluated", "failed"] : ["delivered", "rejected", "failed"])),
    labelled("Set", choice("set", "any", sets)),
    labelled("Score", choice("score", "reward", scores)),
    labelled("From", input("min", { type: "number", step: "any" })),
    labelled("To", input("max", { type: "number", step: "any" })),
    labelled("Text", input("text", { type: "search" })),
    element("button", "Show"),
  ]);
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    const given = Object.fromEntries(new FormData(form));
    const lineage = given.step === String(fields.step) ? fields.lineage : null;
    location.hash = addressOf({ ...given, lineage, evaluation: fields.evaluation });
  });
  return form;
}

function groupRow(group, fields) {
  const isFiltered = SAMPLE_FILTERS.some((name) => fields[name]);
  const scored = group.samples.filter((sample) => sample.reward !== null);
  const rewards = scored.flatMap((sample) => [element(isFiltered && sample.matches ? "mark" : "span", number(sample.reward)), " "]);
  const head = [fateOf(group), ` ${group.prompt_id} `, element("span", rewards, { className: "rewards" })];
  const preview = element("span", group.preview, { className: "preview quiet" });
  const row = element("details", element("summary", [...head, preview]), { className: "group" });
  const inside = row.appendChild(element("div", [], { className: "inside" }));
  let isFilled = false;
  row.addEventListener("toggle", async () => {
    if (!row.open || isFilled) return;
    const query = queryFor(group, fields);
    try {
      inside.replaceChildren(element("div", groupParts(await fetchGroup(query), query)));
      isFilled = true;
    } catch (error) {
      inside.replaceChildren(element("p", error.message, { className: "bad" }));
    }
  });
  return row;
}
