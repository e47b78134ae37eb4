const TIMEOUT_MS = 60000; // a search reads all the text of a step

export const hasToken = () => Boolean(sessionStorage.getItem("token"));
export const setToken = (token) => sessionStorage.setItem("token", token.replace(/[^\x21-\x7e]/g, ""));

/** Takes the token out of a printed link, so that the address can be shared. Says whether there was one. */
export function takeTokenFromAddress() {
  const fields = new URLSearchParams(location.hash.slice(1));
  if (!fields.has("token")) return false;
  setToken(fields.get("token"));
  fields.delete("token");
  history.replaceState(null, "", location.pathname + location.search + (fields.size ? `#${fields}` : ""));
  return true;
}

/** Throws an error whose message is for the reader. */
export async function get(route, query = {}, timeout = TIMEOUT_MS) {
  const headers = hasToken() ? { Authorization: `Bearer ${sessionStorage.getItem("token")}` } : {};
  const given = Object.entries(query).filter(([, value]) => (value ?? "") !== "");
  let answer;
  try {
    answer = await fetch(`page/${route}?${new URLSearchParams(given)}`, { headers, signal: AbortSignal.timeout(timeout) });
  } catch {
    throw new Error("The service does not answer. To read a run that has stopped: rollout-service view RUN_DIR");
  }
  if (answer.ok) return answer.json();
  const problem = await answer.json().catch(() => ({ message: `The service answered ${answer.status}.` }));
  throw new Error(problem.message);
}
