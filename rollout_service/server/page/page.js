// Keeps the head and the charts up to date, and shows the view that the address names.
// A view is never replaced unless the reader asks, or it is empty, so nothing moves while it is read.
import { get, hasToken, setToken, takeTokenFromAddress } from "./api.js";
import { currentSteps, showCurves } from "./curves.js";
import { byId, element, setText } from "./dom.js";
import { groupView } from "./group.js";
import { hasEnded, showOverview, showSilence } from "./overview.js";
import { promptView, promptsView } from "./prompts.js";
import { keepListedGroups, stepView } from "./step.js";

const RETRY_MS = 1000;
const POLL_TIMEOUT_MS = 5000;
let curves = null;
let revision = null;
let unlocked = false;
let shown = null; // the view's step, and whether it has anything to read or may still grow
let views = 0; // asked for so far, so that a slow answer does not replace a newer view

function latestStep() {
  const full = currentSteps(curves).at(-1);
  return full ?? curves.open_step ?? 0;
}

async function showView() {
  if (!curves || !unlocked) return;
  const fields = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  const isList = !fields.prompt && !fields.prompts && !fields.group;
  if (isList) fields.step ??= latestStep();
  const next = { step: Number(fields.step), isList, isOpen: Number(fields.step) === curves.open_step, revision };
  const turn = ++views;
  let parts;
  try {
    if (isList) parts = await stepView(fields, curves);
    else if (fields.group) parts = await groupView(fields);
    else parts = await (fields.prompt ? promptView : promptsView)(fields);
  } catch (error) {
    parts = [element("p", error.message, { className: "bad" })];
  }
  if (turn !== views) return;
  const focused = byId("view").contains(document.activeElement) && document.activeElement.name;
  byId("view").replaceChildren(element("div", parts));
  byId("view").hidden = false;
  if (focused) byId("view").querySelector("form")?.elements[focused]?.focus({ preventScroll: true });
  shown = next;
  offerNewer();
}

/** The button keeps its place while it is unseen. */
function offerNewer() {
  const button = byId("newer");
  if (!button) return;
  const newest = Math.max(latestStep(), curves.open_step ?? 0);
  const hasGrown = shown.isOpen && shown.revision !== revision;
  button.classList.toggle("unseen", !hasGrown && newest <= shown.step);
  setText(button, hasGrown ? "Show new groups" : `Newest: step ${newest}`);
  button.onclick = hasGrown ? showView : () => (location.hash = `#step=${newest}`);
}

async function refresh(wait) {
  const answer = await get("poll", { wait }, POLL_TIMEOUT_MS);
  showOverview(answer.overview);
  const wasLocked = !unlocked;
  unlocked = answer.unlocked;
  byId("unlock").hidden = unlocked;
  setText(byId("refused"), !unlocked && hasToken() ? "That token is wrong, or is from before a restart." : "");
  byId("no-history").hidden = answer.revision !== null;
  if (answer.revision === null || (answer.revision === revision && !wasLocked)) return;
  if (answer.revision !== revision || (wasLocked && unlocked)) await refreshCurves(answer.revision);
  const isEmpty = shown?.isList && !byId("view").querySelector(".group, :focus, .edited");
  if (!shown || isEmpty) await showView();
  else offerNewer();
}

async function refreshCurves(newRevision) {
  try {
    curves = await get("curves");
    revision = newRevision;
    showCurves(curves);
  } catch (error) {
    if (!shown) Object.assign(byId("view"), { hidden: false, textContent: error.message });
  }
}

function scrollToView() {
  (byId("view").querySelector(".sample[open]") ?? byId("view")).scrollIntoView({ block: "nearest" });
}

async function follow() {
  for (let wait = null; ; wait = 1) {
    try {
      await refresh(wait);
      if (!wait && location.hash) scrollToView();
      if (hasEnded()) await keepListedGroups().catch(() => {});
    } catch {
      showSilence();
      await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
    }
  }
}

addEventListener("hashchange", () => {
  if (takeTokenFromAddress() && !unlocked) shown = null; // so that the poll which unlocks the page shows the view
  showView().then(scrollToView);
});
document.querySelector("header a").addEventListener("click", () => location.hash || showView().then(scrollToView));
byId("view").addEventListener("input", (event) => event.target.classList.add("edited"));
byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  setToken(byId("token").value);
  refresh().catch(showSilence);
});
takeTokenFromAddress();
follow();
