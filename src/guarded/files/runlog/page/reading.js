// The numbers of one column, in a tip beside a cursor.

function describeSeries(label, { low, high, nan, inf }, column) {
  const ends = [low[column], high[column]].filter((value) => value !== null);
  const range = [...new Set(ends.map((value) => number(value)))].join(" to ");
  const parts = [range, ...tally(column, nan[column], "NaN"), ...tally(column, inf[column], "Inf")];
  return parts.some(Boolean) ? [`${label} ${parts.filter(Boolean).join(", ")}`] : [];
}

function tally(column, n, what) {
  if (!n) return [];
  return [data.count[column] === 1 ? what : `${count(n)} ${what}`];
}

function describeCell(column, row) {
  const cell = cellAt(column, row), typical = map.typical[row];
  if (cell === ABSENT) return "not logged";
  if (isBad(cell)) return Number.isNaN(cell) ? "NaN" : "Inf";
  const bound = data.count[column] === 1 ? "" : isInverse() ? "down to " : "up to ";
  const ratio = typical && cell > 0 ? `, ×${number(valueOf(cell) / valueOf(typical), 2)} its early level` : "";
  const age = map.logged && !map.logged.includes(column) ? "\nas last logged" : "";
  return `${bound}${number(valueOf(cell))}${ratio}${age}`;
}

function describe(column, row) {
  const start = data.start[column], end = data.end[column], factor = data.factor?.[column] ?? 1;
  const lines = [data.count[column] === 1 ? `step ${count(data.step[column])}` : `steps ${stepsOf([start, end])}`];
  lines.push(...describeSeries("loss", data.loss, column), ...describeSeries("norm", data.norm, column));
  if (data.rate) lines.push(...describeSeries("learning rate", data.rate, column));
  if (factor !== 1) lines.push(`rate factor ${number(factor)}`);
  lines.push(...tally(column, data.clips[column], "clipped"), ...tally(column, data.skips[column], "skipped"));
  lines.push(...tally(column, data.tests[column], "spent on testing a rewind"));
  for (const name of ["alert", "spike", "rewind"]) {
    lines.push(...tally(column, data[`${name}s`].filter((at) => start <= at && at < end).length, name));
  }
  if (data.undone.some(([from, to]) => from < end && start < to)) lines.push("taken back by a rewind");
  if (map) lines.push(`${moduleName(row)}: ${describeCell(column, row)}`);
  return lines.join("\n");
}

// `from` and `to` are pixels along the plot.
function placeCursor(from, to = from) {
  const cursor = byId("cursor");
  cursor.hidden = false;
  cursor.style.left = `${byId("axis").offsetLeft + LEFT + Math.min(from, to)}px`;
  cursor.style.width = `${Math.abs(to - from)}px`;
}

// `y` is in the window. The tip goes above it if a finger would cover it, or the window would cut it.
function showTip(column, row, pixel, y, above = false) {
  const tip = byId("tip"), box = byId("plots").getBoundingClientRect();
  placeCursor(pixel);
  tip.hidden = false;
  tip.textContent = describe(column, row);
  const left = byId("cursor").offsetLeft, fits = left + tip.offsetWidth + 14 < box.width;
  const over = y - 24 - tip.offsetHeight, goesUp = above || y + 14 + tip.offsetHeight > innerHeight;
  tip.style.left = `${Math.max(0, fits ? left + 14 : left - 14 - tip.offsetWidth)}px`;
  tip.style.top = `${(goesUp && over > 0 ? over : y + 14) - box.top}px`;
}

function hideTip() {
  byId("cursor").hidden = byId("tip").hidden = true;
}
