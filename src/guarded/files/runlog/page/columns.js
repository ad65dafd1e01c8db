"use strict";
// The columns that summary.py made, and which of them are on view. report.py joins the scripts.
// Text from the log only ever goes into textContent.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const columns = data.start.length;
const whole = [data.start[0], data.end[columns - 1]];
let view = whole;

const count = (n) => n.toLocaleString("en-US");
const clamp = (value, low, high) => Math.min(high, Math.max(low, value));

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

// A resumed run goes back to an earlier step, so a stretch can hold several attempts.
function stepsOf([from, to]) {
  const spans = [];
  data.attempts.forEach(([start, shift], index) => {
    const first = Math.max(from, start), end = Math.min(to, data.attempts[index + 1]?.[0] ?? to);
    if (first < end) spans.push(`${count(first - shift)} to ${count(end - 1 - shift)}`);
  });
  if (spans.length === 1) return spans[0];
  const resumes = spans.length === 2 ? "a resume" : `${count(spans.length - 1)} resumes`;
  return `${spans[0]}, and ${spans.at(-1)} after ${resumes}`;
}
