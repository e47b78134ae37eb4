// Prompts and model output only ever become text nodes. Nothing in this page parses markup.

export const byId = (id) => document.getElementById(id);

/** Children that are null or false are left out. */
export function element(name, children = [], properties = {}) {
  const node = Object.assign(document.createElement(name), properties);
  node.append(...[children].flat().filter((child) => child !== null && child !== false));
  return node;
}

export const quiet = (text) => element("span", text, { className: "quiet" });

/** Text that is the same stays untouched, and so does a selection in it. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** The address of a view. Fields with no value are left out. */
export function addressOf(fields) {
  return `#${new URLSearchParams(Object.entries(fields).filter(([, value]) => (value ?? "") !== ""))}`;
}

export const link = (children, fields) => element("a", children, { href: addressOf(fields) });

/** Seven digits tell 0.996 from 1 and 100 from 101, and hide the noise of float32. */
export const number = (value, digits = 7) => ((value ?? null) === null ? "–" : String(Number(value.toPrecision(digits))));
export const percent = (value) => ((value ?? null) === null ? "–" : `${number(100 * value, 3)}%`);
export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

export function table(heads, rows) {
  const cells = (name, values) => element("tr", values.map((value) => element(name, value)));
  return element("table", [element("thead", cells("th", heads)), element("tbody", rows.map((row) => cells("td", row)))]);
}

/** Links to the pages before and after this one. */
export function pager(fields, total, pageRows) {
  const offset = Number(fields.offset ?? 0);
  const previous = offset > 0 && link("Previous", { ...fields, offset: Math.max(offset - pageRows, 0) || null });
  const next = offset + pageRows < total && link(`Next ${pageRows}`, { ...fields, offset: offset + pageRows });
  return element("nav", [previous, next]);
}
