// Prompts and model output only ever become text nodes. Nothing here parses markup.
import { drawChart } from "./chart.js";

const REFRESH_MS = 2000;
const RATE_POINTS = 5; // tokens a second are averaged over this many points
const byId = (id) => document.getElementById(id);
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
const short = (value) => String(Number(value.toPrecision(2)));
const percent = (value) => `${Math.round(value * 100)}%`;
const inWords = (name) => name.replaceAll("_", " ");
const listed = (counts) => Object.entries(counts).map(([name, count]) => `${count} ${inWords(name)}`).join(", ");

function element(name, children = [], className = "") {
  const node = document.createElement(name);
  node.append(...[children].flat());
  node.className = className;
  return node;
}

const tableRow = (cells) => element("tr", cells.map((cell) => element("td", cell)));

async function get(route) {
  const token = sessionStorage.getItem("token");
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  return fetch(route, { headers, signal: AbortSignal.timeout(10000) });
}

function showStatus(status, label, sentence) {
  byId("status").className = `badge ${status}`;
  byId("status").textContent = label;
  byId("sentence").textContent = sentence;
}

function showOverview(overview) {
  const { status, activity, batch, budget, groups } = overview;
  showStatus(status, status === activity ? status : `${status}, ${inWords(activity)}`, overview.sentence);
  byId("model").textContent = overview.model;
  Object.assign(byId("cause"), { hidden: !overview.cause, textContent: overview.cause });
  if (!batch) return;
  byId("batch").textContent = `Step ${batch.step}: ${batch.groups} of ${batch.of} groups`;
  Object.assign(byId("filled"), { max: batch.of, value: batch.groups });
  byId("queue").textContent = `Weights at version ${overview.version}. Full batches waiting: ${overview.ready_batches}.`;
  byId("budget").textContent = `${budget.remaining} of ${budget.limit} left`;
  Object.assign(byId("left"), { max: budget.limit || 1, value: budget.remaining });
  byId("reasons").textContent = `Rejected so far: ${listed(overview.rejected) || "none"}.`;
  const { delivered, issued, ...others } = groups;
  byId("delivered").textContent = `${delivered} delivered of ${issued} issued`;
  byId("ledger").textContent = `${listed(others)}.`;
  byId("engines").replaceChildren(...overview.engines.map(engineRow));
  showCharts(overview.points);
}

function engineRow(engine, index) {
  const tone = { serving: "good", down: "bad", dead: "bad", needs_weights: "bad", slow: "bad" }[engine.state];
  const load = engine.capacity ? `${engine.generating} for ${engine.capacity} places` : "";
  const state = element("span", inWords(engine.state), tone);
  const gauges = [engine.memory_use === null ? "" : percent(engine.memory_use), engine.speed ? compact(engine.speed) : ""];
  return tableRow([index, state, engine.version ?? "", load, engine.scoring, ...gauges, element("pre", engine.cause ?? "")]);
}

function showCharts(points) {
  const column = (name) => points.map((point) => point[name]);
  const times = column("time");
  const speeds = points.map((point, at) => {
    const earlier = points[Math.max(at - RATE_POINTS, 0)];
    const tokens = point.generated_tokens - earlier.generated_tokens;
    return at && tokens >= 0 ? tokens / (point.time - earlier.time) : null;
  });
  const rewards = { "before filtering": column("reward_before_filter"), after: column("reward_after_filter") };
  const load = { generating: column("generating"), "being scored": column("scoring"), places: column("capacity") };
  drawChart(byId("acceptance"), times, { "of the last 512 groups": column("acceptance_rate") }, percent, 1);
  drawChart(byId("reward"), times, rewards, short);
  drawChart(byId("tokens"), times, { generated: speeds }, compact);
  drawChart(byId("load"), times, load, compact);
}

function groupView(group) {
  const rewards = group.samples.map((sample) => short(sample.reward)).join(" ");
  const failed = group.outcome === "failed";
  const reason = [];
  if (group.reason) reason.push(element("span", failed ? "failed" : inWords(group.reason), "bad"), " ");
  const lastLine = group.prompt.split("\n").at(-1);
  const summary = element("summary", [...reason, `${group.prompt_id} [${rewards}] `, element("span", lastLine, "quiet")]);
  const rows = group.samples.map((sample) =>
    tableRow([
      `reward ${short(sample.reward)}`,
      `${sample.tokens} tokens${sample.finish_reason === "length" ? ", cut off" : ""}`,
      element("pre", sample.excerpt),
    ]),
  );
  const cause = failed ? [element("pre", group.reason, "bad")] : [];
  const view = element("details", [summary, element("pre", group.prompt), ...cause, element("table", rows)]);
  view.dataset.group = group.group_id;
  return view;
}

function showGroups(list, groups) {
  // A group that is being read stays where it is.
  const open = [...list.children].filter((view) => view.open);
  const fresh = groups.filter((group) => !open.some((view) => view.dataset.group === String(group.group_id)));
  for (const view of [...list.children]) if (!view.open) view.remove();
  list.append(...fresh.map(groupView));
}

async function showRecent() {
  const answer = await get("page/recent");
  const locked = answer.status === 401;
  byId("unlock").hidden = !locked;
  byId("recent").hidden = locked;
  byId("refused").textContent = locked && sessionStorage.getItem("token") ? "That token is wrong." : "";
  if (!answer.ok) return;
  const groups = await answer.json();
  showGroups(byId("accepted"), groups.filter((group) => group.outcome === "accepted"));
  showGroups(byId("rejected"), groups.filter((group) => group.outcome !== "accepted"));
}

async function refresh() {
  try {
    showOverview(await (await get("page/overview")).json());
    await showRecent();
  } catch (error) {
    showStatus("unreachable", "unreachable", `The service does not answer (${error.message}). This is the last that it said.`);
  }
  setTimeout(refresh, REFRESH_MS);
}

byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", byId("token").value.replace(/[^\x21-\x7e]/g, ""));
  showRecent();
});
refresh();
