// Curves by step, drawn by uPlot.

const COLOURS = ["#2f7de1", "#e0701b", "#21a070", "#c24fb0", "#a39214", "#d64550", "#17a2b8", "#7d62d9"];
const CHART_HEIGHT = 190;
const GRID = { stroke: "#8882", width: 1 };

function colourOf(index) {
  return COLOURS[index % COLOURS.length];
}

function swatch(index) {
  const element = h("i.swatch");
  element.style.background = colourOf(index);
  return element;
}

/** A moving average whose weights halve every so many points, corrected for its start as Adam's is. */
function smoothed(values, halfLife) {
  const keep = 0.5 ** (1 / halfLife);
  let sum = 0;
  let weight = 0;
  return values.map((value) => (sum = keep * sum + value) / (weight = keep * weight + 1));
}

/** The place in sorted `steps` of the one that is closest to `step`. */
function nearest(steps, step) {
  const after = steps.findIndex((each) => each >= step);
  if (after < 0) return steps.length - 1;
  return after > 0 && step - steps[after - 1] < steps[after] - step ? after - 1 : after;
}

/**
 * One chart. A line has a name, a colour's index, steps, values, and may have the `low` and `high` of an interval.
 * `view` has the smoothing, the range and the marks, and takes a zoom. `pick` gets the line and step of a click.
 */
class Chart {
  constructor(title, view, pick) {
    Object.assign(this, { title, view, pick, lines: [], readout: h("div.readout"), area: h("div.area") });
    this.element = h("figure", h("figcaption", title), this.readout, this.area);
    this.element.chart = this;
    new ResizeObserver(() => this.area.clientWidth !== this.width && this.draw()).observe(this.area);
  }

  draw(lines = this.lines) {
    this.lines = lines.filter((line) => line.steps.length);
    this.width = this.area.clientWidth;
    this.plot?.destroy();
    this.plot = null;
    this.read(null);
    if (typeof uPlot === "undefined") fill(this.area, h("p.faint", "Install uplot-python to draw the curves."));
    else if (this.width && this.lines.length) this.plot = this.build();
  }

  build() {
    const { smoothing, intervals } = this.view;
    const [series, tables, bands] = [[{}], [], []];
    const add = (steps, values, options) => {
      tables.push([steps, values]);
      return series.push({ spanGaps: true, points: { show: false }, ...options }) - 1;
    };
    for (const line of this.lines) {
      const stroke = colourOf(line.colour);
      const bounded = line.low?.[0].length > 0;
      if (bounded && intervals) {
        const edge = { stroke: stroke + "55", width: 1, points: { show: line.low[0].length === 1, size: 4 } };
        bands.push({ series: [add(...line.high, edge), add(...line.low, edge)], fill: stroke + "26" });
      }
      // An interval is that of the values as they are, so those are not smoothed.
      const smooths = smoothing > 0 && !bounded;
      if (smooths) add(line.steps, line.values, { stroke: stroke + "44", width: 1 });
      line.shown = smooths ? smoothed(line.values, smoothing) : line.values;
      add(line.steps, line.shown, { stroke, width: 2, points: { show: line.steps.length <= 40, size: 6, fill: stroke } });
    }
    const axis = { stroke: "#888", grid: GRID, ticks: { show: false }, font: "12px system-ui, sans-serif" };
    const wholeSteps = [0, 1, 2, 3, 4, 5, 6, 7, 8].flatMap((power) => [1, 2, 5].map((first) => first * 10 ** power));
    const options = {
      width: this.width,
      height: CHART_HEIGHT,
      series,
      bands,
      legend: { show: false },
      scales: {
        x: { time: false, range: (_, low, high) => this.view.range ?? (low < high ? [low, high] : [low - 1, high + 1]) },
        y: { range: (_, low, high) => padded(low ?? 0, high ?? 0) },
      },
      axes: [
        { ...axis, size: 28, incrs: wholeSteps },
        { ...axis, size: 56, values: (_, ticks) => ticks.map((tick) => number(tick, 4)) },
      ],
      cursor: { y: false, points: { show: false }, drag: { setScale: false, dist: 6 } },
      hooks: {
        setCursor: [(plot) => this.read(plot.cursor.left < 0 ? null : plot.posToVal(plot.cursor.left, "x"))],
        setSelect: [(plot) => this.select(plot)],
        draw: [(plot) => this.drawMarks(plot)],
      },
    };
    const plot = new uPlot(options, uPlot.join(tables), this.area);
    let pressed;
    plot.over.addEventListener("mousedown", (event) => (pressed = event.clientX));
    plot.over.addEventListener("click", (event) => Math.abs(event.clientX - pressed) < 6 && this.click(plot, event));
    return plot;
  }

  select(plot) {
    const { left, width } = plot.select;
    const range = [left, left + width].map((position) => plot.posToVal(position, "x"));
    if (width > 0) setTimeout(() => this.view.zoom([Math.floor(range[0]), Math.ceil(range[1])]));
  }

  click(plot, event) {
    const box = plot.over.getBoundingClientRect();
    const [x, y] = [event.clientX - box.left, event.clientY - box.top];
    const points = this.lines.map((line) => {
      const at = nearest(line.steps, plot.posToVal(x, "x"));
      const distance = Math.hypot(plot.valToPos(line.steps[at], "x") - x, plot.valToPos(line.shown[at], "y") - y);
      return { line, step: line.steps[at], distance };
    });
    const [{ line, step }] = points.sort((a, b) => a.distance - b.distance);
    this.pick(line, step);
  }

  /** Shows each line's value at the step under the pointer, or else its last. */
  read(step) {
    const values = this.lines.map((line) => {
      const at = step == null ? line.steps.length - 1 : nearest(line.steps, step);
      const bound = line.low?.[0].indexOf(line.steps[at]) ?? -1;
      const interval = bound < 0 ? "" : ` (${number(line.low[1][bound])} to ${number(line.high[1][bound])})`;
      const note = h("span.faint", `${interval} at step ${line.steps[at]}`);
      return h("span", swatch(line.colour), line.name && line.name + " ", h("b", number(line.values[at], 4)), note);
    });
    fill(this.readout, values);
  }

  /** Draws where a resumed run changed, and the step that is open. */
  drawMarks(plot) {
    const { ctx, bbox } = plot;
    const marks = this.view.marks.map((step) => [step - 0.5, "#d64550", [6, 4]]);
    if (this.view.step != null) marks.push([this.view.step, "#888", []]);
    for (const [step, strokeStyle, dashes] of marks) {
      const x = plot.valToPos(step, "x", true);
      if (x < bbox.left - 1 || x > bbox.left + bbox.width + 1) continue;
      ctx.save();
      Object.assign(ctx, { strokeStyle, lineWidth: devicePixelRatio });
      ctx.setLineDash(dashes);
      ctx.stroke(new Path2D(`M${x} ${bbox.top}v${bbox.height}`));
      ctx.restore();
    }
  }
}

function padded(low, high) {
  const room = (high - low) / 20 || Math.abs(high) / 10 || 1;
  return [low - room, high + room];
}

/** The runs' charts, and the controls that they share. `open` gets the search that a click on a point asks for. */
class Curves {
  constructor(open) {
    Object.assign(this, { open, smoothing: 0, intervals: true, range: null, marks: [], step: null });
    this.charts = new Map(); // by section and title
    this.grids = { headlines: h("div.charts"), pace: h("div.charts"), all: h("div.charts") };

    const smoothing = h("input", { type: "range", min: 0, max: 8, value: 0 });
    smoothing.oninput = () => this.set({ smoothing: smoothing.value > 0 ? 2 ** (smoothing.value - 1) : 0 });
    const intervals = h("input", { type: "checkbox", checked: true });
    intervals.onchange = () => this.set({ intervals: intervals.checked });
    this.ends = [0, 1].map(() => h("input.short", { type: "number", min: 0, onchange: () => this.zoomAsTyped() }));
    this.reset = button("All steps", () => this.zoom(null));
    this.reset.hidden = true;
    this.controls = h(
      "div.controls",
      field("Smoothing", smoothing),
      field("95% intervals", intervals),
      field("From step", this.ends[0]),
      field("To step", this.ends[1]),
      this.reset,
    );

    this.filter = h("input", { type: "search", placeholder: "such as reward/", oninput: () => this.update() });
    this.sections = h("div.controls");
    this.more = h("section", h("h2", "All metrics"), h("div.controls", field("Find a metric", this.filter)), this.sections);
    this.more.append(this.grids.all);
  }

  set(settings) {
    Object.assign(this, settings);
    for (const chart of this.charts.values()) chart.draw();
  }

  zoom(range) {
    this.ends.forEach((input, at) => (input.value = range?.[at] ?? ""));
    this.reset.hidden = !range;
    this.set({ range });
  }

  zoomAsTyped() {
    const last = Math.max(...this.overview.runs.map((run) => run.step ?? 0));
    const range = this.ends.map((input, at) => (input.value === "" ? at * last : Number(input.value)));
    this.reset.hidden = false;
    if (range[0] < range[1]) this.set({ range });
  }

  async update(overview = this.overview) {
    const { all, ...others } = (this.overview = overview).charts;
    this.marks = overview.runs.flatMap((run) => run.marks.map(([step]) => step));
    const prefixes = new Set(all.map(({ title }) => title.replace(/\/.*/s, "/")));
    const show = (prefix) => ((this.filter.value = prefix), this.update());
    fill(this.sections, [...prefixes].map((prefix) => button(prefix, () => show(prefix))));

    const wanted = this.filter.value.toLowerCase();
    const sections = { ...others, all: wanted ? all.filter(({ title }) => title.toLowerCase().includes(wanted)) : [] };
    const keys = Object.values(sections).flat().flatMap((chart) => [...Object.values(chart.lines), ...(chart.interval ?? [])]);
    const request = (this.request = {});
    const points = await pointsOf([...new Set(keys)]);
    if (request !== this.request) return;

    const charts = new Map();
    for (const [section, listed] of Object.entries(sections)) {
      const shown = listed.map(({ title }) => this.charts.get(section + title) ?? this.chart(title));
      const grid = this.grids[section];
      if (shown.length !== grid.children.length || shown.some((chart, at) => chart.element !== grid.children[at])) {
        fill(grid, shown.map((chart) => chart.element));
      }
      shown.forEach((chart, at) => charts.set(section + chart.title, chart) && chart.draw(this.linesOf(listed[at], points)));
    }
    for (const [name, chart] of this.charts) if (!charts.has(name)) chart.draw([]);
    this.charts = charts;
  }

  chart(title) {
    const phase = title.startsWith("eval/") ? "eval" : "";
    return new Chart(title, this, (line, step) => this.open({ run: line.run, step, phase }));
  }

  linesOf({ lines, interval }, points) {
    const [runs, named] = [this.overview.runs, Object.entries(lines)];
    return runs.flatMap((about, run) =>
      named.map(([name, key], at) => ({
        run,
        name: [runs.length > 1 && about.name, name].filter(Boolean).join(" "),
        colour: run * named.length + at,
        steps: points[key][run][0],
        values: points[key][run][1],
        low: interval && points[interval[0]][run],
        high: interval && points[interval[1]][run],
      })),
    );
  }
}

async function pointsOf(keys) {
  if (HELD) return HELD.curves;
  const points = {};
  for (let at = 0; at < keys.length; at += 32) {
    Object.assign(points, await ask("curves", keys.slice(at, at + 32).map((key) => ["key", key])));
  }
  return points;
}
