// The head of the page. The service chooses the words, and `rollout-service status` prints the same.
import { byId, element, setText } from "./dom.js";

const ENDINGS = ["finished", "failed", "stopped"];
let last = null;

export function showOverview(overview) {
  last = { ...overview, figures: overview.figures ?? last?.figures };
  const { label, tone, sentence, cause, model, figures, live } = last;
  setText(byId("status"), label);
  byId("status").className = `badge ${tone}`;
  setText(byId("sentence"), sentence);
  setText(byId("model"), model);
  setText(byId("cause"), cause ?? "");
  Object.assign(byId("cause"), { hidden: !cause, className: tone });
  document.title = `${label} · rollout service`;
  byId("figures").hidden = !figures;
  byId("as-of").hidden = !figures || live;
  if (!figures) return;
  byId("figures").classList.toggle("old", !live);
  if (!live) setText(byId("as-of"), `These figures are from ${new Date(1000 * figures.time).toLocaleString()}.`);
  showTiles(figures.tiles);
  setText(byId("fleet"), figures.fleet);
  showEngines(figures.engines);
}

export const hasEnded = () => ENDINGS.includes(last?.label);

/** How the run ended stays true after its service has gone. */
export function showSilence() {
  const silent = { label: "unreachable", tone: "warning", sentence: "The service does not answer.", cause: null };
  showOverview({ model: "", ...last, ...(hasEnded() ? {} : silent), live: false });
}

function showTiles(tiles) {
  tiles.forEach((tile, index) => {
    const parts = () => [element("h2"), element("p", [], { className: "figure" }), element("p", [], { className: "quiet" })];
    const node = byId("tiles").children[index] ?? byId("tiles").appendChild(element("section", parts()));
    node.id = tile.name.toLowerCase();
    [tile.name, tile.figure, tile.detail].forEach((text, part) => setText(node.children[part], text));
  });
}

/** A row moves only when its engine begins or ceases to ail. */
function showEngines(engines) {
  const list = byId("engines");
  engines.forEach((engine, index) => {
    const id = `engine-${engine.number}`;
    const row = byId(id) ?? element("li", [element("b"), element("span"), element("span"), element("pre")], { id });
    if (list.children[index] !== row) list.insertBefore(row, list.children[index] ?? null);
    row.classList.toggle("ails", engine.ails);
    const texts = [`Engine ${engine.number}`, engine.state.replaceAll("_", " "), engine.figures, engine.cause ?? ""];
    texts.forEach((text, part) => setText(row.children[part], text));
  });
  while (list.children.length > engines.length) list.lastChild.remove();
}
