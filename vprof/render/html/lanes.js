// A scene's lanes on a canvas, with zoom, pan and a chosen span.

const AXIS_PX = 22;
const NAME_PX = 16; // above a lane, where its name is too long to stand beside it
const LONGEST_NAME_BESIDE = 9;
const MOST_TRACKS = 3;
const ZOOM_STEP = 2;
const DRAG_PX = 4;

// The last of the spans, which are in order, that starts by `time`; or -1.
function lastStartedBy(spans, time) {
  let [low, high] = [0, spans.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (spans[middle].start <= time) low = middle + 1;
    else high = middle;
  }
  return low - 1;
}

function spanAt(track, time) {
  const span = track[lastStartedBy(track, time)];
  return span && span.end > time ? span : null;
}

// Spans that run at the same time go on tracks of their own. With no track left, the one that is free soonest.
function inTracks(spans) {
  const tracks = [[]];
  const endOf = (track) => track.at(-1)?.end ?? -Infinity;
  for (const span of spans) {
    let track = tracks.find((each) => endOf(each) <= span.start);
    if (!track && tracks.length < MOST_TRACKS) tracks.push((track = []));
    track ??= tracks.reduce((a, b) => (endOf(b) < endOf(a) ? b : a));
    span.track = tracks.indexOf(track);
    track.push(span);
  }
  return tracks;
}

function inkOn(colour) {
  const [red, green, blue] = [1, 3, 5].map((at) => parseInt(colour.slice(at, at + 2), 16));
  return 0.3 * red + 0.59 * green + 0.11 * blue > 135 ? "#000" : "#fff";
}

class Lanes {
  // `units` formats times. `onSpan` is told of the span to describe, and `onRange` of the times in view.
  constructor(canvas, units, onSpan, onRange) {
    Object.assign(this, { canvas, units, onSpan, onRange, lanes: [], pointers: new Map() });
    canvas.addEventListener("pointerdown", (event) => this.press(event));
    canvas.addEventListener("pointermove", (event) => this.move(event));
    canvas.addEventListener("pointerup", (event) => this.release(event));
    canvas.addEventListener("pointercancel", (event) => this.pointers.delete(event.pointerId));
    canvas.addEventListener("pointerleave", () => this.point(null));
    canvas.addEventListener("wheel", (event) => this.wheel(event), { passive: false });
    canvas.addEventListener("keydown", (event) => this.key(event));
    redrawWhenNeeded(canvas, () => this.draw());
  }

  show(lanes, length) {
    const namedAbove = lanes.some((lane) => lane.name.length > LONGEST_NAME_BESIDE);
    const thickness = lanes.length <= 4 ? 40 : lanes.length <= 8 ? 28 : 18;
    let top = AXIS_PX;
    for (const lane of lanes) {
      top += namedAbove ? NAME_PX : 0;
      Object.assign(lane, { tracks: lane.tracks ?? inTracks(lane.spans), top, height: namedAbove ? 24 : thickness });
      top += lane.height + 4;
    }
    Object.assign(this, { lanes, length, namedAbove, left: namedAbove ? 0 : 52, chosen: null, pointed: null });
    this.canvas.style.height = `${top}px`;
    this.look(0, length);
  }

  get width() {
    return Math.max(this.canvas.clientWidth - this.left, 1);
  }

  xOf(time) {
    return this.left + ((time - this.from) / this.extent) * this.width;
  }

  timeAt(x) {
    return this.from + ((x - this.left) / this.width) * this.extent;
  }

  look(from, extent) {
    this.extent = clamp(extent, Math.min(this.units.closest, this.length), this.length);
    this.from = clamp(from, 0, this.length - this.extent);
    this.onRange(this.from, this.extent);
    this.draw();
  }

  // The time `about` stays where it is on the screen.
  zoom(factor, about = this.centre()) {
    const extent = clamp(this.extent / factor, this.units.closest, this.length);
    this.look(about - ((about - this.from) * extent) / this.extent, extent);
  }

  centre() {
    const middle = this.chosen && (this.chosen.start + this.chosen.end) / 2;
    return this.chosen && middle > this.from && middle < this.from + this.extent ? middle : this.from + this.extent / 2;
  }

  choose(span) {
    [this.chosen, this.pointed] = [span, null];
    const isOutOfView = span && (span.end < this.from || span.start > this.from + this.extent);
    this.look(isOutOfView ? span.start - this.extent / 2 : this.from, this.extent);
    this.onSpan(span);
  }

  zoomTo(span) {
    const extent = Math.max(4 * (span.end - span.start), this.units.closest);
    this.look((span.start + span.end - extent) / 2, extent);
    this.choose(span);
  }

  point(span) {
    if (span === this.pointed) return;
    this.pointed = span;
    this.onSpan(span ?? this.chosen);
    this.draw();
  }

  // The first track has most of a lane, as the others hold only what runs beside it.
  placeOf(lane, track) {
    const others = lane.tracks.length - 1;
    const thin = others ? Math.round((0.4 * lane.height) / others) : 0;
    const main = lane.height - others * thin;
    return track ? [lane.top + main + (track - 1) * thin, thin] : [lane.top, main];
  }

  under({ offsetX, offsetY }) {
    const lane = this.lanes.find((each) => offsetY >= each.top && offsetY < each.top + each.height);
    if (!lane || offsetX < this.left) return null;
    const time = this.timeAt(Math.floor(offsetX) + 0.5);
    const track = lane.tracks.findLast((_, number) => offsetY >= this.placeOf(lane, number)[0]);
    return spanAt(track, time) ?? lane.tracks.map((other) => spanAt(other, time)).find(Boolean) ?? null;
  }

  press(event) {
    this.canvas.setPointerCapture(event.pointerId);
    this.pointers.set(event.pointerId, event.offsetX);
    this.dragged = this.pointers.size > 1;
  }

  move(event) {
    if (!this.pointers.has(event.pointerId)) return this.point(this.under(event));
    const [before, now] = [this.pointers.get(event.pointerId), event.offsetX];
    if (!this.dragged && Math.abs(now - before) < DRAG_PX) return;
    this.dragged = true;
    this.pointers.set(event.pointerId, now);
    const other = [...this.pointers].find(([id]) => id !== event.pointerId)?.[1];
    if (other === undefined) this.look(this.from - ((now - before) / this.width) * this.extent, this.extent);
    else this.zoom(Math.max(Math.abs(now - other), DRAG_PX) / Math.max(Math.abs(before - other), DRAG_PX), this.timeAt(other));
  }

  release(event) {
    if (this.pointers.delete(event.pointerId) && !this.dragged) this.choose(this.under(event));
  }

  // A plain turn of the wheel is left to the page, which would otherwise stop scrolling at the timeline.
  wheel(event) {
    const isSideways = Math.abs(event.deltaX) > Math.abs(event.deltaY);
    if (event.ctrlKey || event.metaKey) this.zoom(ZOOM_STEP ** (-clamp(event.deltaY, -50, 50) / 100), this.timeAt(event.offsetX));
    else if (isSideways) this.look(this.from + (event.deltaX / this.width) * this.extent, this.extent);
    else return;
    event.preventDefault();
  }

  key(event) {
    const sideways = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    const down = { ArrowUp: -1, ArrowDown: 1 }[event.key];
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (event.key === "+" || event.key === "=") this.zoom(ZOOM_STEP);
    else if (event.key === "-") this.zoom(1 / ZOOM_STEP);
    else if (event.key === "0") this.look(0, this.length);
    else if (sideways && event.shiftKey) this.look(this.from + (sideways * this.extent) / 4, this.extent);
    else if (sideways || down) this.choose(this.neighbour(sideways ?? 0, down ?? 0));
    else return;
    event.preventDefault();
  }

  neighbour(sideways, down) {
    const { chosen } = this;
    const lanes = this.lanes.filter((lane) => lane.spans.length);
    if (!lanes.length) return null;
    const nearest = ({ spans }, time) => spans[Math.max(lastStartedBy(spans, time), 0)];
    if (!chosen) return nearest(lanes[0], this.from);
    if (sideways) return chosen.lane.spans[chosen.place + sideways] ?? chosen;
    const lane = lanes[lanes.indexOf(chosen.lane) + down];
    return lane ? nearest(lane, (chosen.start + chosen.end) / 2) : chosen;
  }

  draw() {
    if (!this.lanes.length || !this.canvas.clientWidth) return;
    const context = freshContext(this.canvas);
    const ink = context.fillStyle;
    this.drawAxis(context);
    for (const lane of this.lanes) {
      context.fillStyle = ink;
      context.fillText(lane.name, 0, this.namedAbove ? lane.top - NAME_PX / 2 : lane.top + lane.height / 2);
      lane.tracks.forEach((track, number) => this.drawTrack(context, track, ...this.placeOf(lane, number)));
    }
    context.lineWidth = 2;
    for (const span of [this.chosen, this.pointed].filter(Boolean)) {
      const [top, height] = this.placeOf(span.lane, span.track);
      const [left, right] = [span.start, span.end].map((time) => clamp(this.xOf(time), this.left - 2, this.left + this.width + 2));
      if (right >= this.left) context.strokeRect(left, top - 1, Math.max(right - left, 1), height + 2);
    }
  }

  drawAxis(context) {
    const step = roundStep((this.extent * 90) / this.width);
    for (let tick = Math.ceil(this.from / step) * step; tick <= this.from + this.extent; tick += step) {
      const [x, label] = [this.xOf(tick), this.units.instant(tick, step)];
      context.fillRect(x, 4, 1, AXIS_PX - 6);
      if (x + 4 + context.measureText(label).width < this.canvas.clientWidth) context.fillText(label, x + 4, 10);
    }
  }

  // Each pixel shows the span at its middle, so the work follows the width and not the number of spans. No two
  // colours are blended into one that is in no legend.
  drawTrack(context, track, top, height) {
    const end = this.left + this.width;
    for (let x = this.left; x < end; ) {
      const span = spanAt(track, this.timeAt(x + 0.5));
      const right = span ? clamp(Math.round(this.xOf(span.end)), x + 1, end) : x + 1;
      if (span) this.drawSpan(context, span, x, right, top, height);
      x = right;
    }
  }

  drawSpan(context, span, left, right, top, height) {
    const { kind } = span;
    const parted = clamp(Math.round(this.xOf(span.start + span.first)), left, right);
    const seam = right - left > 3 ? 1 : 0;
    context.fillStyle = kind.colour;
    context.fillRect(left, top, right - left - seam, height);
    if (span.first) {
      context.fillStyle = kind.firstColour;
      context.fillRect(left, top, Math.min(parted, right - seam) - left, height);
    }
    const letters = Math.floor((right - left - 6) / 7);
    if (letters < 5 || height < 10) return;
    context.fillStyle = inkOn(span.first && parted - left > (right - left) / 2 ? kind.firstColour : kind.colour);
    context.fillText(shortened(kind.op || kind.name, letters), left + 3, top + height / 2, right - left - 6);
  }
}
