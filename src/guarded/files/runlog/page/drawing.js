// The curves and the axis.

const LEFT = 48, RIGHT = 10; // margins inside every canvas
const ZERO_GAP = 14; // pixels between a logarithmic scale and the line for 0

const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
const plotWidth = () => Math.max(1, byId("axis").clientWidth - LEFT - RIGHT);
const scaleX = (width) => (at) => LEFT + ((at - view[0]) / (view[1] - view[0])) * width;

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
  const place = (value, from, to, floor) => floor - ((value - from) / (to - from)) * (floor - top);
  if (series === data.rate) low = Math.min(low, 0); // a warm-up spans much, and is no spike
  else if (low >= 0 && high / positive > 50) {
    // 0 has no logarithm, so it gets a line of its own below the scale.
    const floor = low === 0 ? bottom - ZERO_GAP : bottom, margin = Math.log10(high / positive) * 0.05;
    const from = Math.log10(positive) - margin, to = Math.log10(high) + margin;
    const ticks = roundTicks(from, to, (floor - top) / 18, 1).map((tick) => 10 ** tick);
    return {
      y: (value) => (value > 0 ? Math.min(floor, place(Math.log10(value), from, to, floor)) : bottom),
      ticks: low === 0 ? [0, ...ticks] : ticks,
    };
  }
  const margin = (high - low) * 0.05 || Math.abs(high) * 0.1 || 1;
  const from = low >= 0 ? Math.max(0, low - margin) : low - margin, to = high + margin;
  return { y: (value) => place(value, from, to, bottom), ticks: roundTicks(from, to, (bottom - top) / 18) };
}

function drawSeries(id, series) {
  const { pen, width, height, x } = surface(id);
  const shown = visibleColumns(), bottom = height - 10;
  const scale = scaleY(series, shown, 12, bottom);
  pen.textBaseline = "middle";
  pen.textAlign = "right";
  for (const tick of scale?.ticks ?? []) {
    pen.fillStyle = colour("quiet");
    pen.fillText(number(tick, 5), LEFT - 6, scale.y(tick), LEFT - 6);
    pen.fillStyle = colour("rule");
    pen.fillRect(LEFT, Math.round(scale.y(tick)), width - LEFT - RIGHT, 1);
  }
  pen.rect(LEFT, 0, width - LEFT - RIGHT, height);
  pen.clip();
  const bar = (column, top, tall, least) => {
    const left = x(data.start[column]), wide = Math.max(least, x(data.end[column]) - left);
    return [Math.min(left, width - RIGHT - least), top, wide, tall];
  };
  const undone = new Path2D();
  for (const [from, to] of data.undone) undone.rect(x(from), 0, x(to) - x(from), height);
  pen.fillStyle = colour("quiet");
  pen.globalAlpha = 0.14;
  pen.fill(undone);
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
  const marks = [[data.alerts, "alert"], [data.spikes, "spike"], [data.faults, "skip"], [data.rewinds, "rewind"]];
  for (const [positions, ink] of marks) {
    pen.fillStyle = colour(ink);
    for (const middle of new Set(positions.map((at) => Math.round(x(at + 0.5))))) {
      if (labelled) pen.fill(new Path2D(`M${middle - 5} 0h10l-5 9z`));
      if (ink === "rewind") pen.fillRect(middle, 0, 1, height);
      if (ink === "alert") for (let top = 0; top < height; top += 6) pen.fillRect(middle, top, 1, 3);
    }
  }
}

function drawAxis() {
  const { pen, width, x } = surface("axis");
  pen.fillStyle = colour("quiet");
  pen.textAlign = "right";
  pen.fillText("step", LEFT - 18, 18);
  pen.textAlign = "center";
  let free = LEFT - 14;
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
