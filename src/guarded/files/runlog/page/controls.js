// What the buttons, the menus, a mouse, a finger and the keys do.

let incident = null; // the position that the view was last sent to
let reading = null; // the column whose numbers were last shown

function show(from, to) {
  const length = Math.min(Math.max(8, Math.round(to - from)), whole[1] - whole[0]);
  const first = clamp(Math.round(from), whole[0], whole[1] - length);
  view = [first, first + length];
  byId("range").textContent = `Steps ${stepsOf(view)}`;
  byId("whole").disabled = length === whole[1] - whole[0];
  byId("previous").disabled = neighbour(-1) === undefined;
  byId("next").disabled = neighbour(1) === undefined;
  hideTip();
  for (const id of ["loss", "norm", "rate"]) if (data[id]) drawSeries(id, data[id]);
  if (map) drawModules();
  drawAxis();
}

function neighbour(direction) {
  const from = incident ?? (direction > 0 ? view[0] - 1 : view[1]);
  return data.incidents[direction > 0 ? "find" : "findLast"]((at) => (at - from) * direction > 0);
}

function focusOn(position) {
  incident = position;
  reading = columnAt(position);
  show(position - 96, position + 32);
}

function zoom(from, to) {
  incident = null;
  show(from, to);
}

function chooseRow(row) {
  choose(maps.indexOf(map), row);
  drawSeries("figure", seriesOfChosen());
}

// A measure with no figures by module, such as the loss, is shown by the gradient norms.
function goTo({ position, measure, module }) {
  const index = Math.max(0, maps.findIndex((map) => map.measure === measure));
  if (map && module !== undefined) choose(index, rowOf(maps[index], module));
  focusOn(Number(position));
}

function followPointer() {
  const plots = byId("plots");
  const offset = (event) => clamp(event.clientX - byId("axis").getBoundingClientRect().left - LEFT, 0, plotWidth() - 0.01);
  const positionAt = (pixel) => view[0] + (pixel / plotWidth()) * (view[1] - view[0]);
  const isOnMap = (event) => ["heat", "overview"].includes(event.target.id);
  const rowAt = (event) => {
    const { top, height } = event.target.getBoundingClientRect(), rows = map.modules.length;
    return clamp(Math.floor(((event.clientY - top) / height) * rows), 0, rows - 1);
  };
  const read = (event, row) => {
    reading = columnAt(positionAt(offset(event)));
    showTip(reading, row, offset(event), event.clientY, event.pointerType === "touch");
  };
  let anchor = null; // where a drag began
  plots.onpointerdown = (event) => {
    if (event.target.tagName !== "CANVAS" || event.button) return hideTip();
    anchor = offset(event);
    event.target.setPointerCapture(event.pointerId);
  };
  plots.onpointermove = (event) => {
    if (event.target.tagName !== "CANVAS") hideTip();
    else if (anchor === null) read(event, isOnMap(event) ? rowAt(event) : chosen);
    else {
      hideTip();
      placeCursor(anchor, offset(event));
    }
  };
  plots.onpointerup = (event) => {
    if (anchor === null) return;
    const [from, to] = [anchor, offset(event)].sort((a, b) => a - b);
    anchor = null;
    if (to - from > (event.pointerType === "touch" ? 12 : 4)) return zoom(positionAt(from), positionAt(to));
    if (isOnMap(event)) chooseRow(rowAt(event));
    read(event, chosen);
  };
  plots.onpointercancel = () => {
    anchor = null;
    hideTip();
  };
  // A finger leaves as soon as it is lifted, and its tip has to stay.
  plots.onpointerleave = (event) => {
    if (event.pointerType !== "touch") hideTip();
  };
  plots.ondblclick = (event) => {
    if (event.target.tagName === "CANVAS") zoom(...whole);
  };
  byId("modules").onclick = (event) => {
    const label = event.target.closest("[data-row]");
    if (label) chooseRow(Number(label.dataset.row));
  };
}

function followKeys() {
  const plots = byId("plots");
  const current = () => clamp(reading ?? 0, columnAt(view[0]), columnAt(view[1] - 1));
  const read = (column) => {
    reading = clamp(column, 0, columns - 1);
    const start = data.start[reading], end = data.end[reading], length = view[1] - view[0];
    if (end <= view[0] || start >= view[1]) zoom(start - length / 2, start + length / 2);
    const pixel = clamp(scaleX(plotWidth())((start + end) / 2) - LEFT, 0, plotWidth());
    showTip(reading, chosen, pixel, Math.max(0, plots.getBoundingClientRect().top));
  };
  const zoomBy = (factor) => {
    const middle = data.start[current()], half = ((view[1] - view[0]) * factor) / 2;
    zoom(middle - half, middle + half);
  };
  plots.onkeydown = (event) => {
    if (event.target.tagName === "SELECT" || event.ctrlKey || event.metaKey || event.altKey) return;
    const stride = event.shiftKey ? 10 : 1;
    let column = current();
    switch (event.key) {
      case "ArrowLeft": column -= stride; break;
      case "ArrowRight": column += stride; break;
      case "Home": column = 0; break;
      case "End": column = columns - 1; break;
      case "ArrowUp": if (map) chooseRow(chosen - stride); break;
      case "ArrowDown": if (map) chooseRow(chosen + stride); break;
      case "+": case "=": zoomBy(0.5); break;
      case "-": zoomBy(2); break;
      case "Escape": return hideTip();
      default: return;
    }
    event.preventDefault();
    read(column);
  };
  plots.onfocus = () => {
    if (plots.matches(":focus-visible")) read(current());
  };
  plots.onblur = hideTip;
}

if (columns) {
  const redraw = () => show(...view);
  byId("charts").hidden = false;
  byId("by-rate").hidden = !data.rate;
  byId("by-module").hidden = !maps.length;
  for (const key of document.querySelectorAll(".key.rewind, .key.undone")) key.hidden = !data.rewinds.length;
  byId("colouring").options[0].text = `against steps ${stepsOf(data.early)}`;
  for (const { measure } of maps) byId("measure").add(new Option(TITLES.get(measure) ?? measure));
  if (maps.length) choose(0, 0);
  byId("measure").onchange = ({ target: { selectedIndex } }) => {
    choose(selectedIndex, rowOf(maps[selectedIndex], map.modules[chosen]));
    redraw();
  };
  byId("module").onchange = ({ target }) => chooseRow(target.selectedIndex);
  followPointer();
  followKeys();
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
