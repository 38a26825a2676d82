// Joins a timeline's parts: the steps, the lanes, the words on one span, and the lists of the longest.
// `packing.py` describes the data.

const LONGEST_LISTED = 6;
const LONGEST_NAME = 70; // where it stands before the figures

const inUnit = (value, size, name, step) => {
  const digits = clamp(Math.ceil(-Math.log10(step / size) - 1e-9), 0, 6);
  return `${withDecimals(value / size, digits)} ${name}`;
};

// By the unit of the data. A length is rounded as in the page's text, and an instant finely enough for `step`.
const UNITS = {
  ns: {
    closest: 2000,
    length: (ns) => (ns < 999_500 ? `${figure(ns / 1e3)} us` : ns < 1e10 ? `${figure(ns / 1e6)} ms` : `${figure(ns / 1e9)} s`),
    instant: (ns, step = 1000) => inUnit(ns, 1e6, "ms", step),
  },
  ms: {
    closest: 1000,
    length: (ms) => inUnit(ms, 1000, "s", ms < 9950 && ms % 1000 ? 100 : 1000),
    instant: (ms, step = 1000) => inUnit(ms, 1000, "s", step),
  },
};

async function unpacked(text) {
  const bytes = Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).json();
}

function kindsOf(data) {
  return data.kinds.map((numbers) => {
    const kind = Object.fromEntries(data.fields.map((field, at) => [field, data.texts[numbers[at]]]));
    const [row, firstRow] = [data.rows[kind.row], data.rows[kind.first_row]];
    return { ...kind, colour: row.colour, label: row.label, firstColour: firstRow?.colour, firstLabel: firstRow?.label };
  });
}

function laneOf(columns, kinds) {
  const lane = { name: columns.name, coarse: columns.coarse };
  let end = 0;
  lane.spans = columns.kind.map((kind, place) => {
    const start = end + columns.after[place];
    end = start + columns.length[place];
    const [early, first, layer] = [columns.early[place], columns.first[place], columns.layer[place]];
    const opens = columns.chosen[place];
    return { lane, place, opens, kind: kinds[kind], start, end, early, first, layer, length: end - start + (lane.coarse ? early : 0) };
  });
  return lane;
}

const swatch = (colour) => element("i", { className: "swatch", style: `background: ${colour}` });
const joined = (...words) => words.filter(Boolean).join(", ");
const placeInModel = (span) => joined(span.kind.op, span.layer >= 0 && `layer ${span.layer}`);

class Explorer {
  constructor(box, data) {
    Object.assign(this, { box, data, kinds: kindsOf(data), units: UNITS[data.unit] });
    const showRange = (from, extent) => {
      const [low, high] = [from, from + extent].map((time) => this.units.instant(time, roundStep(extent / 200)));
      this.part("range").textContent = `${low} to ${high}`;
    };
    this.view = new Lanes(this.part("lanes"), this.units, (span) => this.describe(span), showRange);
    const does = { in: () => this.view.zoom(ZOOM_STEP), out: () => this.view.zoom(1 / ZOOM_STEP), all: () => this.view.look(0, Infinity) };
    for (const button of box.querySelectorAll("[data-does]")) button.addEventListener("click", does[button.dataset.does]);
  }

  part(name) {
    return this.box.querySelector(`.${name}`);
  }

  async start() {
    const { list, scenes } = this.data;
    const columns = list && (await unpacked(list.steps));
    [this.part("live").hidden, this.part("stills").hidden] = [false, true];
    if (!list) return this.show(scenes[0]);
    const byStep = new Map(scenes.map((scene) => [scene.step, scene]));
    const steps = new Steps(this.box, columns, list.shortcuts, byStep, async (step, byTheReader) => {
      await this.show(byStep.get(step.step), step);
      if (byTheReader) this.part(byStep.has(step.step) ? "detail" : "scene").scrollIntoView({ block: "nearest" });
    });
    this.part("left-out").textContent = this.leftOutWords(steps.steps.length);
    steps.choose(steps.numbered(scenes[0]?.step) ?? steps.numbered(list.shortcuts[0]?.[1]) ?? steps.steps[0], false);
  }

  leftOutWords(listed) {
    const [held, { total }] = [this.data.scenes.length, this.data.list];
    const thinned = listed < total ? `Of ${whole(total)} steps, ${whole(listed)} are listed: the extremes of each stretch. ` : "";
    if (!held) return `${thinned}The page holds no step's kernels.`;
    if (held === total) return "The page holds the kernels of every step.";
    return `${thinned}To stay small, the page holds the kernels of ${whole(held)} of the ${whole(total)}: the typical, the stalled, and then the slowest. The others are paler.`;
  }

  async show(scene, step) {
    this.wanted = scene;
    this.box.ariaBusy = "true";
    const lanes = scene && (scene.unpacked ??= (await unpacked(scene.lanes)).map((columns) => laneOf(columns, this.kinds)));
    if (this.wanted !== scene) return; // another was chosen meanwhile
    this.part("view").hidden = !scene;
    this.part("scene-title").textContent = scene?.title ?? `Step ${whole(step.step)}: ${figure(step.ms)} ms`;
    this.part("scene-note").textContent = scene?.note ?? this.notHeldWords(step);
    if (scene) {
      const spans = lanes.flatMap((lane) => lane.spans);
      this.view.show(lanes, scene.length);
      this.view.choose(spans.find((span) => span.opens) ?? null);
      this.showKey(spans);
      this.showLongest(spans);
    }
    this.box.ariaBusy = "false";
  }

  notHeldWords(step) {
    if (!this.data.scenes.length) return "The capture gives this step's time, and nothing of what ran in it.";
    const [from, to] = [Math.max(step.start_s - 0.001, 0), step.start_s + (2 * step.ms) / 1000];
    return `This step's kernels are not in the page. To see them, run vprof report again with --window ${from.toFixed(3)}:${(to + 0.001).toFixed(3)}`;
  }

  lengthWords(span) {
    if (!span.lane.coarse) return this.units.length(span.length);
    return span.length < 1000 ? "under 1 s" : this.units.length(span.length - (span.length % 1000));
  }

  describe(span) {
    const line = (...words) => element("p", {}, ...words);
    if (!span) return this.part("detail").replaceChildren(element("p", { className: "muted" }, "Point at a bar, or tap it."));
    const [{ kind }, { length, instant }] = [span, this.units];
    const parts = kind.firstLabel
      ? [swatch(kind.firstColour), `${kind.firstLabel} ${length(span.first)}; `, swatch(kind.colour), `${kind.label} ${length(span.end - span.start - span.first)}. `]
      : [swatch(kind.colour), `${joined(kind.label, placeInModel(span))}. `];
    const time = span.lane.coarse ? `The next line comes ${this.lengthWords(span)} later` : this.lengthWords(span);
    const overlap = !span.lane.coarse && span.early > 0 && `started ${length(span.early)} early, while the kernel before it still ran`;
    const where = `${span.lane.name}, from ${span.end < span.length ? "before the view" : instant(span.end - span.length)}`;
    const [name, inFull] = [shortened(kind.name, LONGEST_NAME), kind.full_name || kind.name];
    this.part("detail").replaceChildren(
      line(element("b", { className: "name" }, name)),
      line(element("b", { className: "time" }, time), ` (${joined(where, kind.firstLabel && placeInModel(span), overlap)})`),
      line(...parts, kind.note),
      element("p", { className: "muted" }, inFull === name ? "" : inFull),
    );
  }

  showKey(spans) {
    const colours = new Set();
    for (const { kind, first } of spans) colours.add(kind.label).add(first ? kind.firstLabel : null);
    const rows = Object.values(this.data.rows).filter((row) => colours.has(row.label));
    this.part("key").replaceChildren(...rows.map((row) => element("span", {}, swatch(row.colour), row.label)));
  }

  // The same work on several ranks or in several layers is listed once, by its longest.
  showLongest(spans) {
    const lists = new Map();
    for (const span of spans.filter((each) => each.kind.list).sort((a, b) => b.length - a.length)) {
      if (!lists.has(span.kind.list)) lists.set(span.kind.list, new Map());
      const [list, work] = [lists.get(span.kind.list), `${span.kind.name} ${span.kind.op}`];
      if (list.size < LONGEST_LISTED && !list.has(work)) list.set(work, span);
    }
    const tables = [...lists].sort(([a], [b]) => b.localeCompare(a)).map(([title, list]) => {
      const rows = [...list.values()].map((span) => this.longestRow(span));
      return element("div", {}, element("h3", {}, title), element("table", {}, element("tbody", {}, ...rows)));
    });
    this.part("longest").replaceChildren(...tables);
  }

  longestRow(span) {
    const where = span.lane.coarse ? "" : `${joined(span.lane.name, placeInModel(span))}. `; // a line's note says where
    const about = element("small", {}, where, span.kind.note);
    const name = element("td", {}, element("button", {}, shortened(span.kind.name, LONGEST_NAME)), about);
    const row = element("tr", {}, name, element("td", { className: "number" }, this.lengthWords(span)));
    row.addEventListener("click", () => {
      this.view.zoomTo(span);
      this.part("lanes").scrollIntoView({ block: "nearest" });
    });
    return row;
  }
}

// An older browser keeps the still pictures.
for (const box of "DecompressionStream" in window ? document.querySelectorAll(".explorer") : []) {
  const data = JSON.parse(box.querySelector("script").textContent);
  const hasSomething = Boolean(data.list || data.scenes.length);
  box.ariaBusy = String(hasSomething);
  if (hasSomething) new Explorer(box, data).start();
}
