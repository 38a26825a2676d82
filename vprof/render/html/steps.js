// Every step, in a chart and in a list that sorts.

const ROWS_AT_A_TIME = 60;
const WIDE_RANGE = 8; // the longest step over the shortest, from which the scale is logarithmic
const STALL_COLOUR = "#d3462d";
const STEP_COLUMNS = [
  { key: "step", title: "step", format: whole },
  { key: "phase", title: "phase" },
  { key: "ms", title: "ms", format: figure },
  { key: "start_s", title: "starts at s", format: (seconds) => seconds.toFixed(3), minor: true },
  { key: "requests", title: "requests", format: whole, minor: true },
  { key: "idle_ms", title: "GPU idle, ms", format: figure },
  { key: "wait_ms", title: "waiting for ranks, ms", format: figure, minor: true },
  { key: "note", title: "why not in the rates" },
];

class Steps {
  // `columns` has an array for each key. `held` are the numbers of the steps whose kernels the page holds.
  constructor(box, columns, shortcuts, held, onChoice) {
    const keys = Object.keys(columns);
    this.steps = columns.step.map((_, at) => Object.fromEntries(keys.map((key) => [key, columns[key][at]])));
    this.columns = STEP_COLUMNS.filter(({ key }) => columns[key].some((value) => value !== null && value !== ""));
    Object.assign(this, { held, onChoice, order: [...this.steps], shown: 0 });
    [this.chart, this.list, this.body] = [".step-chart", ".step-list", ".step-list tbody"].map((name) => box.querySelector(name));
    this.buttons = shortcuts.map(([label, number]) => {
      const button = element("button", { value: number }, label);
      button.addEventListener("click", () => this.choose(this.numbered(number)));
      return button;
    });
    box.querySelector(".shortcuts").append(...this.buttons);
    box.querySelector(".step-list thead").append(element("tr", {}, ...this.columns.map((column) => this.header(column))));
    this.list.addEventListener("scroll", () => {
      if (this.list.scrollTop + 2 * this.list.clientHeight > this.list.scrollHeight) this.showMore();
    });
    this.chart.addEventListener("click", (event) => this.choose(this.nearest(event)));
    redrawWhenNeeded(this.chart, () => this.draw());
    this.showMore();
  }

  numbered(number) {
    return this.steps.find((step) => step.step === number);
  }

  header(column) {
    const header = element("th", { scope: "col", className: classOf(column) }, element("button", {}, column.title));
    header.addEventListener("click", () => {
      const sign = nextSortSign(header, Boolean(column.format));
      const { key } = column;
      // What is unknown goes last, in either direction.
      const compare = (a, b) => (a === null) - (b === null) || sign * ((a > b) - (a < b));
      this.order.sort((a, b) => compare(a[key], b[key]));
      this.body.replaceChildren();
      this.shown = this.list.scrollTop = 0;
      this.showMore();
    });
    return header;
  }

  // Rows are made as the list scrolls, since a long run has tens of thousands.
  showMore() {
    this.body.append(...this.order.slice(this.shown, this.shown + ROWS_AT_A_TIME).map((step) => this.row(step)));
    this.shown += ROWS_AT_A_TIME;
    this.markChosen();
  }

  row(step) {
    const cells = this.columns.map((column) => {
      const value = step[column.key];
      const text = value === null ? "-" : (column.format?.(value) ?? value);
      return element("td", { className: classOf(column) }, column.key === "step" ? element("button", {}, text) : text);
    });
    const row = element("tr", { className: this.held.has(step.step) ? "" : "not-held", step }, ...cells);
    row.addEventListener("click", () => this.choose(step));
    return row;
  }

  choose(step, byTheReader = true) {
    this.chosen = step;
    const row = this.markChosen();
    if (row && !row.matches(":hover, :focus-within")) this.list.scrollTop = row.offsetTop - this.list.clientHeight / 2;
    for (const button of this.buttons) button.ariaPressed = String(Number(button.value) === step.step);
    this.draw();
    this.onChoice(step, byTheReader);
  }

  markChosen() {
    this.body.querySelector("[aria-current]")?.removeAttribute("aria-current");
    const row = [...this.body.rows].find((each) => each.step === this.chosen);
    row?.setAttribute("aria-current", "true");
    return row;
  }

  // Where each step's mark lies, and the lines of the scale.
  layOut() {
    const [width, height, left, top, bottom] = [this.chart.clientWidth, this.chart.clientHeight, 64, 10, 24];
    const times = this.steps.map((step) => step.ms).filter((ms) => ms > 0);
    const [least, most] = [times.reduce((a, b) => Math.min(a, b), Infinity), times.reduce((a, b) => Math.max(a, b), 1e-6)];
    const isWide = most > WIDE_RANGE * least;
    const scaled = isWide ? (ms) => Math.log(Math.max(ms, least / 1.5) / (least / 1.5)) : (ms) => ms;
    const [first, last] = [this.steps[0].step, this.steps.at(-1).step];
    const x = (step) => left + 8 + ((step.step - first) / Math.max(last - first, 1)) * (width - left - 18);
    const y = (ms) => height - bottom - (scaled(ms) / scaled(1.1 * most)) * (height - top - bottom);
    const lines = [];
    const next = isWide ? (ms) => roundStep(ms * (most / least) ** 0.2 * 1.01) : (ms) => ms + roundStep(most / 4);
    for (let ms = isWide ? roundStep(least / 1.5) : 0; ms <= 1.1 * most; ms = next(ms)) lines.push(ms);
    return { x, y, lines, left, first, last };
  }

  nearest({ offsetX, offsetY }) {
    const { x, y } = this.layOut();
    const distance = (step) => Math.hypot(x(step) - offsetX, y(step.ms) - offsetY);
    return this.steps.reduce((best, step) => (distance(step) < distance(best) ? step : best));
  }

  draw() {
    if (!this.chart.clientWidth) return;
    const [context, { x, y, lines, left, first, last }] = [freshContext(this.chart), this.layOut()];
    const [ink, foot] = [context.fillStyle, this.chart.clientHeight - 8];
    context.fillText(`step ${whole(first)}`, left, foot);
    context.textAlign = "right";
    context.fillText(`step ${whole(last)}`, this.chart.clientWidth, foot);
    for (const ms of lines) context.fillText(`${whole(Number(ms.toPrecision(3)))} ms`, left - 6, y(ms));
    context.globalAlpha = 0.15;
    for (const ms of lines) context.fillRect(left, y(ms), this.chart.clientWidth, 1);
    const size = this.steps.length > 200 ? 2 : 6;
    for (const step of this.steps) {
      const isStall = step.note.startsWith("stall");
      const side = isStall ? 6 : size;
      context.fillStyle = isStall ? STALL_COLOUR : ink;
      context.globalAlpha = isStall || !this.held.size || this.held.has(step.step) ? 1 : 0.45;
      context.fillRect(x(step) - side / 2, y(step.ms) - side / 2, side, side);
    }
    context.globalAlpha = 1;
    if (this.chosen) context.strokeRect(x(this.chosen) - 7, y(this.chosen.ms) - 7, 14, 14);
  }
}

function classOf(column) {
  return `${column.format ? "number" : ""} ${column.minor ? "minor" : ""}`;
}
