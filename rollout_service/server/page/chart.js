const WIDTH = 280;
const HEIGHT = 130;
// Margins, which hold the axes' labels.
const LEFT = 38;
const TOP = 8;
const BOTTOM = 18;

function shape(name, attributes, text = "") {
  const node = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [key, value] of Object.entries(attributes)) node.setAttribute(key, value);
  node.textContent = text;
  return node;
}

/** Draws one line for each entry of `series`, whose values are null where unknown. The axis includes 0 and `atLeast`. */
export function drawChart(figure, times, series, format, atLeast = 0) {
  const known = Object.values(series).flat().filter((value) => value !== null);
  const low = Math.min(0, ...known);
  const high = Math.max(atLeast, ...known);
  const seconds = times.at(-1) - times[0] || 1;
  const x = (time) => LEFT + ((time - times[0]) / seconds) * (WIDTH - LEFT - 2);
  const y = (value) => TOP + (1 - (value - low) / (high - low || 1)) * (HEIGHT - TOP - BOTTOM);

  const svg = shape("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img" });
  for (const value of new Set([low, (low + high) / 2, high])) {
    svg.append(shape("line", { x1: LEFT, x2: WIDTH, y1: y(value), y2: y(value) }));
    svg.append(shape("text", { x: LEFT - 4, y: y(value) + 3, "text-anchor": "end" }, format(value)));
  }
  const ago = seconds < 120 ? `${Math.round(seconds)} s ago` : `${Math.round(seconds / 60)} min ago`;
  svg.append(shape("text", { x: LEFT, y: HEIGHT - 3 }, ago));
  svg.append(shape("text", { x: WIDTH, y: HEIGHT - 3, "text-anchor": "end" }, "now"));

  const caption = document.createElement("figcaption");
  Object.entries(series).forEach(([name, values], index) => {
    const moves = values.map((value, at) => {
      if (value === null) return "";
      const followsGap = (values[at - 1] ?? null) === null;
      return `${followsGap ? "M" : "L"}${x(times[at])},${y(value)}`;
    });
    svg.append(shape("path", { d: moves.join(""), class: `series-${index}` }));
    const label = caption.appendChild(document.createElement("span"));
    label.className = `series-${index}`;
    const latest = values.at(-1) ?? null;
    label.textContent = `${latest === null ? "–" : format(latest)} ${name}`;
  });
  figure.replaceChildren(svg, caption);
}
