// One chart by step, drawn by uPlot.
import { element, number } from "./dom.js";

const HEIGHT = 130;
const COLOURS = 6; // as many as page.css has
const DRAG_PIXELS = 4; // a shorter drag is a click
const WHOLE_STEPS = [1, 2, 5].flatMap((first) => [0, 1, 2, 3, 4, 5, 6].map((power) => first * 10 ** power)).sort((a, b) => a - b);
const DASHES = { restart: [2, 3], rewind: [6, 3] };
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

/** With no cursor, the legend has the last values. One that is not of the last step says so. */
function lastOf(data, index, format, remarkAt) {
  const at = data[index].findLastIndex((value) => value !== null);
  return format(data[index][at]) + (at >= 0 && at < data[0].length - 1 ? ` at ${data[0][at]}` : "") + remarkAt(at);
}

export class Chart {
  /** `choose` is called with the step that is clicked. */
  constructor(title, format, choose) {
    this.format = format;
    this.choose = choose;
    this.figure = element("figure");
    this.node = element("section", [element("h2", title), this.figure], { ariaLabel: title });
    new ResizeObserver(() => this.plot?.setSize(this.size())).observe(this.figure);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.plot?.redraw(false, true));
  }

  /**
   * `series` maps each name to its values, with null where there is none. A mark has a `kind` and a `step`.
   * One that names a `series` has a `remark`, which the legend puts beside that series' value at that step.
   */
  show(steps, series, marks = []) {
    this.marks = marks;
    const names = [...series.keys()];
    const data = [steps, ...series.values()];
    if (JSON.stringify(names) !== this.names) {
      this.names = JSON.stringify(names);
      this.plot?.destroy();
      this.plot = new uPlot(this.options(names), data, this.figure);
      this.listen(this.plot.over);
      return;
    }
    const { min, max } = this.plot.scales.x;
    const isZoomed = min > this.plot.data[0][0] || max < this.plot.data[0].at(-1);
    this.plot.setData(data);
    if (isZoomed) this.plot.setScale("x", { min, max });
  }

  size() {
    return { width: this.figure.clientWidth || 260, height: HEIGHT };
  }

  options(names) {
    const axis = { stroke: () => colour("quiet"), grid: { stroke: () => colour("line"), width: 1 }, ticks: { show: false } };
    const labels = (_, values) => values.map((value) => this.format(value));
    const widest = (_, values) => 14 + 7 * Math.max(3, ...(values ?? []).map((label) => label.length));
    const legend = (format, label) => (plot, value, index, at) => {
      const remarkAt = (row) => this.marks.findLast(({ series, step }) => series === label && step === plot.data[0][row])?.remark ?? "";
      return at === null ? lastOf(plot.data, index, format, remarkAt) : format(value) + remarkAt(at);
    };
    const line = (label, index) => ({
      label,
      stroke: () => colour(`series-${index % COLOURS}`),
      width: 1.5,
      spanGaps: true,
      points: { size: 4 },
      value: legend(this.format, label),
    });
    return {
      ...this.size(),
      scales: {
        x: { time: false, range: (_, min, max) => [min, max > min ? max : min + 1] },
        y: { range: (_, min, max) => (min || max ? uPlot.rangeNum(min, max, 0.1, true) : [0, 1]) },
      },
      axes: [
        { ...axis, size: 24, gap: 6, incrs: WHOLE_STEPS, grid: { show: false } },
        { ...axis, size: widest, gap: 2, values: labels, space: 24 },
      ],
      cursor: { y: false, sync: { key: "steps" } },
      series: [{ label: "step", value: legend(number, "step") }, ...names.map(line)],
      hooks: { draw: [(plot) => this.drawMarks(plot)] },
    };
  }

  listen(area) {
    let pressedAt = 0;
    area.addEventListener("mousedown", (event) => (pressedAt = event.clientX));
    area.addEventListener("mouseup", (event) => {
      if (event.button || Math.abs(event.clientX - pressedAt) >= DRAG_PIXELS) return;
      const index = this.plot.posToIdx(event.clientX - area.getBoundingClientRect().left);
      this.choose(this.plot.data[0][index]);
    });
  }

  /** Restarts and rewinds are lines, evaluations are ticks at the foot, and changes ticks at the top. */
  drawMarks({ ctx, bbox, valToPos, scales }) {
    ctx.save();
    ctx.lineWidth = devicePixelRatio;
    for (const { kind, step } of this.marks.filter(({ step }) => step >= scales.x.min && step <= scales.x.max)) {
      const x = valToPos(step, "x", true);
      const foot = bbox.top + bbox.height;
      ctx.strokeStyle = colour(kind === "rewind" ? "bad" : "ink");
      ctx.setLineDash((DASHES[kind] ?? []).map((length) => length * devicePixelRatio));
      ctx.beginPath();
      ctx.moveTo(x, kind === "evaluation" ? foot - 6 * devicePixelRatio : bbox.top);
      ctx.lineTo(x, kind === "change" ? bbox.top + 6 * devicePixelRatio : foot);
      ctx.stroke();
    }
    ctx.restore();
  }
}
