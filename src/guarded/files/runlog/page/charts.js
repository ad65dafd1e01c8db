"use strict";
// Draws the columns that summary.py made. Text from the log only ever goes into textContent.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const columns = data.start.length;

const LEFT = 58, RIGHT = 10; // margins inside every canvas
const ABSENT = 0, ZERO = 1, INF = 65534, NAN = 65535, PER_DOUBLING = 256;
const PER_DECADE = PER_DOUBLING * Math.log2(10);
const normOf = (code) => 2 ** (code / PER_DOUBLING - 100);

const TITLES = new Map(Object.entries({
  grad_norm: "Gradient norm", activation: "Peak activation", attention_logit: "Attention logit",
  exp_input: "Input of exp", headroom: "Headroom", weight_norm: "Weight norm",
  update_ratio: "Update over weight",
}));
const gradients = { measure: "grad_norm", modules: data.modules, heat: data.heat, typical: data.typical };
const maps = [gradients, ...(data.health ?? [])].filter((map) => map.modules?.length);
let map, heat, chosen = 0; // the measure on view, its code for each column and module, and one row
const whole = [data.start[0], data.end[columns - 1]];
let view = whole;
let rowHeight = 0;

const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
const count = (n) => n.toLocaleString("en-US");
const clamp = (value, low, high) => Math.min(high, Math.max(low, value));
const plotWidth = () => Math.max(1, byId("axis").clientWidth - LEFT - RIGHT);
const scaleX = (width) => (at) => LEFT + ((at - view[0]) / (view[1] - view[0])) * width;
const moduleName = (row) => map.modules[row] || "(the model itself)";
const isInverse = () => map.measure === "headroom"; // stored so that the largest code is the worst
const valueOf = (code) => (code === ZERO ? 0 : isInverse() ? 1 / normOf(code) : normOf(code));

// A figure that is logged now and then keeps its value until the next, but not for ever.
function codesOf({ heat, logged, modules }) {
  const text = atob(heat), bytes = new Uint8Array(text.length), rows = modules.length;
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  const codes = new Uint16Array(bytes.buffer);
  if (!logged) return codes;
  const all = new Uint16Array(columns * rows), since = new Array(rows).fill(-Infinity);
  const last = new Uint16Array(rows);
  let longest = 50;
  logged.forEach((column, at) => {
    all.set(codes.subarray(at * rows, (at + 1) * rows), column * rows);
    if (at) longest = Math.max(longest, data.start[column] - data.start[logged[at - 1]]);
  });
  for (let column = 0, at = 0; column < columns; column++) {
    const isBad = data.norm.mean[column] === null; // only finite figures are logged
    for (let row = 0; row < rows; row++, at++) {
      if (all[at] !== ABSENT) [since[row], last[row]] = [data.end[column], all[at]];
      else if (!isBad && data.start[column] - since[row] < longest) all[at] = last[row];
    }
  }
  return all;
}

function seriesOfChosen() {
  const codes = Array.from({ length: columns }, (_, column) => heat[column * map.modules.length + chosen]);
  const values = codes.map((code) => (code === ABSENT || code >= INF ? null : valueOf(code)));
  return { low: values, high: values, mean: values, nan: codes.map((code) => code >= INF), inf: [] };
}

function number(value, digits = 4) {
  const size = Math.abs(value);
  if (size === 0 || (size >= 1e-3 && size < 1e5)) return String(+value.toPrecision(digits));
  return value.toExponential(digits - 1).replace(/\.?0*e\+?/, "e");
}

function columnAt(position) {
  let low = 0, high = columns - 1;
  while (low < high) {
    const middle = (low + high + 1) >> 1;
    if (data.start[middle] <= position) low = middle;
    else high = middle - 1;
  }
  return low;
}

function visibleColumns() {
  const first = columnAt(view[0]);
  return Array.from({ length: columnAt(view[1] - 1) - first + 1 }, (_, i) => first + i);
}

function stepAt(position) {
  return position - data.attempts.findLast(([start]) => start <= position)[1];
}

function roundTicks(low, high, wanted, least = 0) {
  const rough = (high - low) / wanted;
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = Math.max(least, power * [1, 2, 5, 10].find((factor) => power * factor >= rough));
  const first = Math.ceil(low / gap);
  const length = clamp(Math.floor(high / gap) - first + 1, 0, 50);
  return Array.from({ length }, (_, i) => (first + i) * gap);
}

function surface(id) {
  const canvas = byId(id), width = canvas.clientWidth, height = canvas.clientHeight;
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = `11px ${getComputedStyle(document.body).fontFamily}`;
  return { pen, width, height, x: scaleX(plotWidth()) };
}

// Logarithmic where the values span enough for a spike to flatten everything else.
function scaleY(series, shown, top, bottom) {
  let low = Infinity, high = -Infinity, positive = Infinity;
  for (const column of shown) {
    if (series.low[column] === null) continue;
    low = Math.min(low, series.low[column]);
    high = Math.max(high, series.high[column]);
    for (const part of [series.low, series.high]) {
      if (part[column] > 0) positive = Math.min(positive, part[column]);
    }
  }
  if (low > high) return null;
  const logarithmic = low >= 0 && high / positive > 50;
  const warp = logarithmic ? (value) => Math.log10(Math.max(value, positive)) : (value) => value;
  const margin = (warp(high) - warp(low)) * 0.05 || Math.abs(high) * 0.1 || 1;
  const from = warp(low) - margin, to = warp(high) + margin;
  const ticks = roundTicks(from, to, 6, logarithmic ? 1 : 0);
  return {
    y: (value) => bottom - ((warp(value) - from) / (to - from)) * (bottom - top),
    ticks: logarithmic ? ticks.map((t) => 10 ** t).filter((t) => t >= positive) : ticks,
  };
}

function drawSeries(id) {
  const { pen, width, height, x } = surface(id);
  const series = id === "figure" ? seriesOfChosen() : data[id], shown = visibleColumns(), bottom = height - 10;
  const scale = scaleY(series, shown, 12, bottom);
  pen.textBaseline = "middle";
  pen.textAlign = "right";
  for (const tick of scale?.ticks ?? []) {
    pen.fillStyle = colour("quiet");
    pen.fillText(number(tick, 5), LEFT - 8, scale.y(tick));
    pen.fillStyle = colour("rule");
    pen.fillRect(LEFT, Math.round(scale.y(tick)), width - LEFT - RIGHT, 1);
  }
  pen.rect(LEFT, 0, width - LEFT - RIGHT, height);
  pen.clip();
  const bar = (column, top, tall, least) => {
    const left = x(data.start[column]), wide = Math.max(least, x(data.end[column]) - left);
    return [Math.min(left, width - RIGHT - least), top, wide, tall];
  };
  const skips = new Path2D(); // one shape, so that a crowd of them does not hide the curve
  for (const column of shown) if (data.skips[column]) skips.rect(...bar(column, 0, height, 2));
  pen.fillStyle = colour("skip");
  pen.globalAlpha = 0.35;
  pen.fill(skips);
  pen.fillStyle = colour("clip");
  for (const column of id === "norm" ? shown.filter((c) => data.clips[c]) : []) {
    pen.globalAlpha = 0.2 + (0.8 * data.clips[column]) / data.count[column];
    pen.fillRect(...bar(column, bottom + 3, 5, 1));
  }
  pen.globalAlpha = 1;
  if (scale) drawCurve(pen, series, shown, x, scale.y, colour(id));
  else {
    pen.fillStyle = colour("quiet");
    pen.textAlign = "center";
    const bad = shown.some((column) => series.nan[column] || series.inf[column]);
    pen.fillText(bad ? "NaN or Inf throughout" : "not logged", (LEFT + width) / 2, height / 2);
  }
  drawMarks(pen, x, height, id === "loss");
}

// The mean as a line, inside a band from the least to the greatest value of each pixel.
function drawCurve(pen, series, shown, x, y, ink) {
  const points = [];
  for (const column of shown) {
    const middle = x((data.start[column] + data.end[column]) / 2), last = points.at(-1);
    const weight = data.count[column], mean = series.mean[column];
    if (mean === null) points.push(null);
    else if (last && middle - last.x < 1) {
      last.low = Math.min(last.low, series.low[column]);
      last.high = Math.max(last.high, series.high[column]);
      last.weight += weight;
      last.mean += ((mean - last.mean) * weight) / last.weight;
    } else {
      points.push({ x: middle, low: series.low[column], high: series.high[column], mean, weight });
    }
  }
  const band = new Path2D(), line = new Path2D();
  points.forEach((point, index) => {
    if (!point) return;
    const before = points[index - 1], after = points[index + 1];
    const wide = Math.max(1, after ? after.x - point.x : 1);
    band.rect(point.x - wide / 2, y(point.high), wide, y(point.low) - y(point.high));
    line[before ? "lineTo" : "moveTo"](point.x, y(point.mean));
    if (!before && !after) line.arc(point.x, y(point.mean), 1, 0, 2 * Math.PI);
  });
  pen.fillStyle = pen.strokeStyle = ink;
  pen.globalAlpha = 0.4;
  pen.fill(band);
  pen.globalAlpha = 1;
  pen.lineWidth = 1.4;
  pen.lineJoin = "round";
  pen.stroke(line);
}

function drawMarks(pen, x, height, labelled) {
  pen.fillStyle = colour("quiet");
  pen.textAlign = "left";
  let free = -Infinity;
  for (const left of data.resumes.map(x)) {
    for (let top = 0; top < height; top += 6) pen.fillRect(left, top, 1, 3);
    if (labelled && left > free) pen.fillText("resumed", left + 5, 7);
    free = left + 60;
  }
  for (const [positions, ink] of [[data.alerts, "alert"], [data.spikes, "spike"], [data.faults, "skip"]]) {
    pen.fillStyle = colour(ink);
    for (const middle of new Set(positions.map((at) => Math.round(x(at + 0.5))))) {
      if (labelled) pen.fill(new Path2D(`M${middle - 5} 0h10l-5 9z`));
      if (ink === "alert") for (let top = 0; top < height; top += 6) pen.fillRect(middle, top, 1, 3);
    }
  }
}

function channels(hex) {
  const digits = hex.length === 4 ? hex.replace(/\w/g, "$&$&") : hex;
  return [1, 3, 5].map((at) => parseInt(digits.slice(at, at + 2), 16));
}

// The colour of each code of a row. The relative ramp runs from a tenth to a thousand times.
function colouring() {
  const relative = byId("colouring").value === "relative";
  const names = colour("ramp").split(/\s+/).slice(relative ? 0 : 1), stops = names.map(channels);
  const ramp = Array.from({ length: 256 }, (_, shade) => {
    const at = (shade / 256) * (stops.length - 1), stop = Math.floor(at);
    return stops[stop].map((low, i) => low + (stops[stop + 1][i] - low) * (at - stop));
  });
  let low = INF, high = ZERO;
  for (const code of relative ? [] : heat) {
    if (code > ZERO && code < INF) [low, high] = [Math.min(low, code), Math.max(high, code)];
  }
  low = Math.max(low, high - 10 * PER_DECADE);
  byId("ramp").style.background = `linear-gradient(to right, ${names})`;
  const ends = isInverse() ? ["×10", "×0.001"] : ["×0.1", "×1000"];
  byId("coldest").textContent = relative ? ends[0] : low > high ? "" : number(valueOf(low), 2);
  byId("hottest").textContent = relative ? ends[1] : low > high ? "" : number(valueOf(high), 2);
  const bad = channels(colour("bad")), absent = channels(colour("card"));
  return (code, row) => {
    if (code === ABSENT) return absent;
    if (code >= INF) return bad;
    const share = relative
      ? ((code - (map.typical[row] || code)) / PER_DECADE + 1) / 4
      : (code - low) / Math.max(1, high - low);
    return ramp[clamp(Math.floor(share * 256), 0, 255)];
  };
}

function drawHeat() {
  const rows = map.modules.length;
  const { pen, height } = surface("heat");
  const width = Math.round(plotWidth()), x = scaleX(width);
  const largest = new Uint16Array(width * rows); // so that one bad step survives any zoom
  for (const column of visibleColumns()) {
    const first = clamp(Math.round(x(data.start[column]) - LEFT), 0, width - 1);
    const end = clamp(Math.round(x(data.end[column]) - LEFT), first + 1, width);
    for (let row = 0; row < rows; row++) {
      const code = heat[column * rows + row];
      for (let at = row * width + first; at < row * width + end; at++) {
        if (code > largest[at]) largest[at] = code;
      }
    }
  }
  const image = new ImageData(width, rows), paint = colouring();
  image.data.fill(255);
  largest.forEach((code, at) => image.data.set(paint(code, Math.floor(at / width)), 4 * at));
  const pixels = Object.assign(document.createElement("canvas"), { width, height: rows });
  pixels.getContext("2d").putImageData(image, 0, 0);
  pen.imageSmoothingEnabled = false;
  pen.drawImage(pixels, LEFT, 0, width, height);
  pen.fillStyle = colour("card");
  for (let row = 1; row < rows && rowHeight >= 8; row++) pen.fillRect(LEFT, row * rowHeight, width, 1);
}

function drawAxis() {
  const { pen, width, x } = surface("axis");
  pen.fillStyle = colour("quiet");
  pen.textAlign = "right";
  pen.fillText("step", LEFT - 24, 18);
  pen.textAlign = "center";
  let free = -Infinity;
  data.attempts.forEach(([start, shift], index) => {
    const end = data.attempts[index + 1]?.[0] ?? Infinity;
    for (const step of roundTicks(view[0] - shift, view[1] - shift, width / 100, 1)) {
      const at = step + shift, middle = x(at + 0.5), half = pen.measureText(count(step)).width / 2;
      if (at < start || at >= Math.min(end, view[1]) || middle - half < free) continue;
      pen.fillRect(middle, 0, 1, 5);
      pen.fillText(count(step), Math.min(middle, width - half), 18);
      free = middle + half + 10;
    }
  });
}

function choose(index, row) {
  if (maps[index] !== map) heat = codesOf((map = maps[index]));
  chosen = row;
  byId("measure").selectedIndex = index;
  byId("figure-measure").textContent = byId("measure").selectedOptions[0].text;
  byId("figure-module").textContent = moduleName(row);
  labelModules();
}

// The module itself, or else the first one inside it. -1 if the measure has neither.
function rowOf({ modules }, name) {
  const row = modules.indexOf(name);
  return row >= 0 ? row : modules.findIndex((other) => other.startsWith(`${name}.`));
}

function labelModules() {
  const rows = map.modules.length;
  byId("modules").replaceChildren();
  rowHeight = rows <= 64 ? clamp(Math.floor(360 / rows), 13, 20) : Math.ceil(640 / rows);
  byId("heat").style.height = `${rows * rowHeight}px`;
  const every = Math.ceil(13 / rowHeight);
  for (let row = 0; row < rows; row += every) {
    const label = byId("modules").appendChild(document.createElement("div"));
    label.style.height = `${Math.min(every, rows - row) * rowHeight}px`;
    label.style.lineHeight = `${Math.max(13, rowHeight)}px`;
    const isChosen = row <= chosen && chosen < row + every;
    label.className = isChosen ? "chosen" : "";
    label.title = moduleName(isChosen ? chosen : row);
    label.appendChild(document.createElement("bdi")).textContent = label.title;
  }
}

function show(from, to) {
  const length = Math.min(Math.max(8, Math.round(to - from)), whole[1] - whole[0]);
  const first = clamp(Math.round(from), whole[0], whole[1] - length);
  view = [first, first + length];
  byId("range").textContent = `Steps ${count(stepAt(first))} to ${count(stepAt(view[1] - 1))}`;
  byId("whole").disabled = length === whole[1] - whole[0];
  byId("previous").disabled = neighbour(-1) === undefined;
  byId("next").disabled = neighbour(1) === undefined;
  drawSeries("loss");
  drawSeries("norm");
  if (map) {
    drawSeries("figure");
    drawHeat();
  }
  drawAxis();
}

let incident = null; // the position that the view was last sent to

function neighbour(direction) {
  const from = incident ?? (direction > 0 ? view[0] - 1 : view[1]);
  return data.incidents[direction > 0 ? "find" : "findLast"]((at) => (at - from) * direction > 0);
}

function focusOn(position) {
  incident = position;
  show(position - 96, position + 32);
}

function zoom(from, to) {
  incident = null;
  show(from, to);
}

function describe(column, row) {
  const single = data.count[column] === 1, step = data.step[column];
  const last = step + data.end[column] - data.start[column] - 1;
  const tally = (n, what) => (n ? [single ? what : `${count(n)} ${what}`] : []);
  const lines = [single ? `step ${count(step)}` : `steps ${count(step)} to ${count(last)}`];
  for (const name of ["loss", "norm"]) {
    const { low, high, nan, inf } = data[name];
    const ends = new Set([low[column], high[column]].filter((value) => value !== null));
    const range = [...ends].map((value) => number(value)).join(" to ");
    const parts = [range, ...tally(nan[column], "NaN"), ...tally(inf[column], "Inf")].filter(Boolean);
    if (parts.length) lines.push(`${name} ${parts.join(", ")}`);
  }
  lines.push(...tally(data.clips[column], "clipped"), ...tally(data.skips[column], "skipped"));
  for (const name of ["alert", "spike"]) {
    const here = data[`${name}s`].filter((at) => data.start[column] <= at && at < data.end[column]);
    lines.push(...tally(here.length, name));
  }
  if (row !== null) {
    const code = heat[column * map.modules.length + row], typical = map.typical[row];
    const ratio = typical ? `, ×${number(valueOf(code) / valueOf(typical), 2)} its median` : "";
    const bound = single ? "" : isInverse() ? "down to " : "up to ";
    const special = { [ABSENT]: "not logged", [ZERO]: "0", [INF]: "Inf", [NAN]: "NaN" }[code];
    const value = special ?? `${bound}${number(valueOf(code), 3)}${ratio}`;
    lines.push(`${moduleName(row)}: ${value}`);
    if (map.logged && !special && !map.logged.includes(column)) lines.push("as last logged");
  }
  return lines.join("\n");
}

function followPointer() {
  const plots = byId("plots"), cursor = byId("cursor"), tip = byId("tip");
  const origin = () => byId("axis").getBoundingClientRect().left + LEFT;
  const offset = (event) => clamp(event.clientX - origin(), 0, plotWidth() - 0.01);
  const positionAt = (pixel) => view[0] + (pixel / plotWidth()) * (view[1] - view[0]);
  const rowAt = (event) => clamp(Math.floor(event.offsetY / rowHeight), 0, map.modules.length - 1);
  let anchor = null;
  plots.onpointerdown = (event) => {
    if (event.target.tagName !== "CANVAS" || event.button) return;
    anchor = offset(event);
    event.target.setPointerCapture(event.pointerId);
  };
  plots.onpointerup = (event) => {
    const [from, to] = [anchor ?? offset(event), offset(event)].sort((a, b) => a - b);
    if (to - from > 4) zoom(positionAt(from), positionAt(to));
    else if (anchor !== null && event.target.id === "heat") {
      choose(maps.indexOf(map), rowAt(event));
      show(...view);
    }
    plots.onpointerleave();
  };
  plots.onpointerleave = plots.onpointercancel = () => {
    anchor = null;
    cursor.hidden = tip.hidden = true;
  };
  plots.onpointermove = (event) => {
    const box = plots.getBoundingClientRect(), here = offset(event);
    cursor.hidden = event.target.tagName !== "CANVAS";
    tip.hidden = cursor.hidden || anchor !== null;
    cursor.style.left = `${origin() - box.left + Math.min(here, anchor ?? here)}px`;
    cursor.style.width = `${Math.abs(here - (anchor ?? here))}px`;
    if (tip.hidden) return;
    const row = event.target.id === "heat" ? rowAt(event) : event.target.id === "figure" ? chosen : null;
    tip.textContent = describe(columnAt(positionAt(here)), row);
    const left = event.clientX - box.left, fits = left + tip.offsetWidth + 14 < box.width;
    tip.style.left = `${Math.max(0, fits ? left + 14 : left - 14 - tip.offsetWidth)}px`;
    tip.style.top = `${event.clientY - box.top + 14}px`;
  };
  plots.ondblclick = () => zoom(...whole);
}

function goTo({ position, measure, module }) {
  const index = maps.findIndex((map) => map.measure === measure);
  if (index >= 0) choose(index, Math.max(0, rowOf(maps[index], module)));
  focusOn(Number(position));
}

if (columns) {
  const redraw = () => show(...view);
  byId("charts").hidden = false;
  byId("by-module").hidden = !maps.length;
  for (const { measure } of maps) byId("measure").add(new Option(TITLES.get(measure) ?? measure));
  if (maps.length) choose(0, 0);
  byId("measure").onchange = ({ target: { selectedIndex } }) => {
    choose(selectedIndex, Math.max(0, rowOf(maps[selectedIndex], map.modules[chosen])));
    redraw();
  };
  followPointer();
  byId("whole").onclick = () => zoom(...whole);
  byId("previous").onclick = () => focusOn(neighbour(-1));
  byId("next").onclick = () => focusOn(neighbour(1));
  byId("colouring").onchange = window.onresize = redraw;
  matchMedia("(prefers-color-scheme: dark)").onchange = redraw;
  for (const button of document.querySelectorAll("[data-position]")) {
    button.onclick = () => {
      goTo(button.dataset);
      byId("charts").scrollIntoView();
    };
  }
  const first = document.querySelector("#first > button");
  if (first) goTo(first.dataset);
  else redraw();
}
