// The figures by module: the heat map, its labels, and the module that is chosen.

const ABSENT = -Infinity; // a figure that was not logged

const TITLES = new Map(Object.entries({
  grad_norm: "Gradient norm", activation: "Peak activation", attention_logit: "Attention logit",
  exp_input: "Input of exp", headroom: "Headroom", weight_norm: "Weight norm",
  update_ratio: "Update over weight",
}));
const gradients = { measure: "grad_norm", modules: data.modules, heat: data.heat, typical: data.typical };
const maps = [gradients, ...(data.health ?? [])].filter((map) => map.modules?.length);
let map, heat, chosen = 0; // the measure on view, its cell for each column and module, and one row

const moduleName = (row) => map.modules[row] || "(the model itself)";
const cellAt = (column, row) => heat[column * map.modules.length + row];
const isInverse = () => map.measure === "headroom"; // stored so that the largest cell is the worst
const valueOf = (cell) => (isInverse() ? 1 / cell : cell);
const isBad = (cell) => Number.isNaN(cell) || valueOf(cell) === Infinity;
const rowHeight = () => byId("heat").getBoundingClientRect().height / map.modules.length;

// A figure that is logged now and then keeps its value until the next, but not for ever.
function cellsOf({ heat, logged, modules }) {
  const text = atob(heat), bytes = new Uint8Array(text.length), rows = modules.length;
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  const cells = new Float32Array(bytes.buffer);
  if (!logged) return cells;
  const all = new Float32Array(columns * rows).fill(ABSENT), since = new Array(rows).fill(-Infinity);
  const last = new Float32Array(rows);
  let longest = 50;
  logged.forEach((column, at) => {
    all.set(cells.subarray(at * rows, (at + 1) * rows), column * rows);
    if (at) longest = Math.max(longest, data.start[column] - data.start[logged[at - 1]]);
  });
  for (let column = 0, at = 0; column < columns; column++) {
    const hasFailed = data.norm.mean[column] === null; // only finite figures are logged
    for (let row = 0; row < rows; row++, at++) {
      if (all[at] !== ABSENT) [since[row], last[row]] = [data.end[column], all[at]];
      else if (!hasFailed && data.start[column] - since[row] < longest) all[at] = last[row];
    }
  }
  return all;
}

function seriesOfChosen() {
  const cells = Array.from({ length: columns }, (_, column) => cellAt(column, chosen));
  const values = cells.map((cell) => (cell === ABSENT || isBad(cell) ? null : valueOf(cell)));
  return { low: values, high: values, mean: values, nan: cells.map(isBad), inf: [] };
}

function channels(hex) {
  const digits = hex.length === 4 ? hex.replace(/\w/g, "$&$&") : hex;
  return [1, 3, 5].map((at) => parseInt(digits.slice(at, at + 2), 16));
}

// A function that gives a cell its shade: the index of a colour in `palette`, the worst last.
// The relative ramp runs from a tenth to a thousand times the module's early level.
function shading() {
  const relative = byId("colouring").value === "relative";
  const names = colour("ramp").split(/\s+/).slice(relative ? 0 : 1), stops = names.map(channels);
  const ramp = Array.from({ length: 254 }, (_, shade) => {
    const at = (shade / 254) * (stops.length - 1), stop = Math.floor(at);
    return stops[stop].map((low, i) => low + (stops[stop + 1][i] - low) * (at - stop));
  });
  let low = Infinity, high = 0;
  for (const cell of relative ? [] : heat) {
    if (cell > 0 && cell < Infinity) [low, high] = [Math.min(low, cell), Math.max(high, cell)];
  }
  low = Math.max(low, high / 1e10);
  byId("ramp").style.background = `linear-gradient(to right, ${names})`;
  const ends = isInverse() ? ["×10", "×0.001"] : ["×0.1", "×1000"];
  byId("coldest").textContent = relative ? ends[0] : low > high ? "" : number(valueOf(low), 2);
  byId("hottest").textContent = relative ? ends[1] : low > high ? "" : number(valueOf(high), 2);
  const shadeOf = (cell, row) => {
    if (cell === ABSENT) return 0;
    if (isBad(cell)) return 255;
    if (cell <= 0) return 1;
    const share = relative
      ? (Math.log10(cell / map.typical[row]) + 1) / 4
      : Math.log(cell / low) / (Math.log(high / low) || 1);
    return 1 + clamp(Math.floor(share * 254), 0, 253);
  };
  return { shadeOf, palette: [channels(colour("card")), ...ramp, channels(colour("bad"))] };
}

// Each pixel has the worst shade of its steps and modules, so that one bad cell survives any zoom.
// The style sheet stretches the lines of pixels to their height.
function drawHeat(id, lines) {
  const rows = map.modules.length, width = Math.round(plotWidth()), x = scaleX(width);
  const { shadeOf, palette } = shading(), shades = new Uint8Array(width * lines);
  for (const column of visibleColumns()) {
    const first = clamp(Math.round(x(data.start[column]) - LEFT), 0, width - 1);
    const end = clamp(Math.round(x(data.end[column]) - LEFT), first + 1, width);
    for (let row = 0; row < rows; row++) {
      const shade = shadeOf(cellAt(column, row), row), line = Math.floor((row * lines) / rows) * width;
      for (let at = line + first; at < line + end; at++) shades[at] = Math.max(shades[at], shade);
    }
  }
  const image = new ImageData(width, lines);
  image.data.fill(255);
  shades.forEach((shade, at) => image.data.set(palette[shade], 4 * at));
  const canvas = Object.assign(byId(id), { width: LEFT + width, height: lines });
  canvas.style.width = `${canvas.width}px`;
  canvas.getContext("2d").putImageData(image, LEFT, 0);
}

// Every row has its label, so many rows have to scroll. Then an overview shows them all.
function drawModules() {
  const rows = map.modules.length, list = byId("rows");
  drawSeries("figure", seriesOfChosen());
  drawHeat("heat", rows);
  byId("all-modules").hidden = list.scrollHeight <= list.clientHeight + 1;
  if (!byId("all-modules").hidden) drawHeat("overview", Math.min(rows, byId("overview").clientHeight));
}

function listModules() {
  const labels = new DocumentFragment(), options = new DocumentFragment();
  map.modules.forEach((_, row) => {
    const label = labels.appendChild(document.createElement("div"));
    label.title = label.appendChild(document.createElement("bdi")).textContent = moduleName(row);
    label.dataset.row = row;
    options.append(new Option(moduleName(row)));
  });
  byId("modules").replaceChildren(labels);
  byId("module").replaceChildren(options);
  byId("rows").style.setProperty("--rows", map.modules.length);
}

function choose(index, row) {
  if (maps[index] !== map) {
    map = maps[index];
    heat = cellsOf(map);
    listModules();
  }
  chosen = clamp(row, 0, map.modules.length - 1);
  byId("measure").selectedIndex = index;
  byId("module").selectedIndex = chosen;
  byId("figure-measure").textContent = byId("measure").selectedOptions[0].text;
  byId("figure-module").textContent = moduleName(chosen);
  document.querySelector(".chosen")?.classList.remove("chosen");
  byId("modules").children[chosen].classList.add("chosen");
  const list = byId("rows"), top = chosen * rowHeight();
  const isInSight = top + rowHeight() > list.scrollTop && top < list.scrollTop + list.clientHeight;
  if (!isInSight) list.scrollTop = top - list.clientHeight / 2;
}

// The module itself, or else the first one inside it. -1 if the measure has neither.
function rowOf({ modules }, name) {
  const row = modules.indexOf(name);
  return row >= 0 ? row : modules.findIndex((other) => other.startsWith(`${name}.`));
}
