const PAGE_SIZE = 200;
const FACETS = ["status", "phase", "step", "rank"];
const SEVERITY = { pass: 0, warn: 1, fail: 2 };

for (const row of data.rows) {
  row.worst = row.outputs[0];
  row.status = row.worst.status;
  row.text = [row.op, row.module, row.source, row.worst.kind, row.reason, row.worst.dtype].join(" ").toLowerCase();
}

function place(row) {
  return [`rank ${row.rank}`, row.process, `step ${row.step}`, row.phase, row.module].filter(Boolean).join(", ");
}

function opensDetail(node, row) {
  node.tabIndex = 0;
  node.addEventListener("click", () => showDetail(row));
  node.addEventListener("keydown", (event) => {
    if (event.key !== "Enter") return;
    event.preventDefault(); // Or the same key press would reach the Close button.
    showDetail(row);
  });
  return node;
}

// The last axis runs across, and all others down. Each cell stands for a block of elements.
function errorMap(output) {
  const across = output.shape.at(-1) ?? 1;
  const down = output.shape.slice(0, -1).reduce((product, size) => product * size, 1);
  const span = (size, cells, cell) => {
    const [first, last] = [Math.floor((cell * size) / cells), Math.floor(((cell + 1) * size) / cells) - 1];
    return first === last ? `${first}` : `${first} to ${last}`;
  };
  const grid = element("div", "map");
  const columns = output.error_map[0].length;
  grid.style.gridTemplateColumns = `repeat(${columns}, 12px)`;
  output.error_map.forEach((digits, y) => [...digits].forEach((digit, x) => {
    const cell = grid.appendChild(element("i", digit > 0 ? "wrong" : ""));
    if (digit > 0) cell.style.opacity = 0.3 + (0.7 * digit) / 9;
    cell.title = `rows ${span(down, output.error_map.length, y)}, columns ${span(across, columns, x)}`;
  }));
  const hint = `${down} rows by ${across} columns. The deeper the red, the more of a cell's values are wrong.`;
  return [element("h3", "", `Where ${output.name} is wrong`), element("p", "hint", hint), grid];
}

function showDetail(row) {
  const figures = [
    ["Status", (o) => [o.status, o.kind].filter(Boolean).join(": ")],
    ["Type", (o) => `${o.dtype}[${o.shape.join(", ")}]`],
    ["Error / tolerance", (o) => figure(o.ratio)],
    ["Cosine", (o) => figure(o.cosine, 9)],
    ["Max absolute error", (o) => figure(o.max_abs_error)],
    ["Max relative error", (o) => figure(o.max_rel_error)],
    ["Max ULPs", (o) => figure(o.max_ulps)],
    ...["max", "min", "mean", "nan", "inf"].map((name) => [
      `${name}: device / reference`,
      (o) => `${figure(o.device[name], 6)} / ${figure(o.reference[name], 6)}`,
    ]),
  ];
  const table = element(
    "table", "",
    element("tr", "", element("th", ""), ...row.outputs.map((o) => element("th", "", o.name))),
    ...figures.map(([label, cell]) =>
      element("tr", "", element("th", "", label), ...row.outputs.map((o) => element("td", "", cell(o))))),
  );
  const blocks = [
    ["Inputs", row.inputs && `${row.inputs} on ${row.device}\n${row.layouts}`],
    ["Its NaN or inf reaches", row.reaches],
    ["Fallback", row.replaced && "The job went on with the CPU's result."],
    ["Forward line", data.stacks[row.forward_stack].join("\n")],
    ["Call stack", data.stacks[row.stack].join("\n")],
    [row.op.startsWith("torch.compile.") ? "Reproducer, for python" : "Dump, for online-dispatch replay", row.dump],
    ["Reference", row.self_checked && "The very CPU kernel under test: there is no second opinion on this op."],
  ].filter(([, text]) => text);
  $("#detail-body").replaceChildren(
    element("h2", "", `#${row.index} ${row.op}`),
    element("p", "hint wrap", place(row)),
    element("p", row.status, row.reason),
    ...row.outputs.filter((output) => output.error_map.length).flatMap(errorMap),
    element("div", "scroll", table),
    ...blocks.flatMap(([title, text]) => [element("h3", "", title), element("pre", "", text)]),
  );
  $("#detail").showModal();
}

function drawSummary() {
  document.title = $("#title").textContent = `online-dispatch: ${data.title}`;
  $("#headline").textContent = data.headline;
  $("#headline").className = !data.checked || data.statuses.fail || data.firstNonFinite !== null ? "fail" : "";
  $("#notes").append(...data.notes.map((note) => element("p", "", `Note: ${note}`)));
  if (data.advice) $("#notes").append(element("p", "", data.advice));
  if (data.firstNonFinite !== null) {
    const row = data.rows[data.firstNonFinite];
    const text = [`First NaN or inf: ${row.op} (${place(row)}).`, ...data.origin].join(" ");
    $("#notes").prepend(opensDetail(element("p", "wrap harms", text), row));
  }
  $("#culprits-section").hidden = !data.culprits.length;
  for (const culprit of data.culprits) {
    const row = data.rows[culprit.row];
    $("#culprits tbody").append(opensDetail(element(
      "tr", "",
      element("td", row.status, row.status),
      element("td", "code wrap", row.op),
      element("td", "number", `${culprit.calls} of ${culprit.of}`),
      element("td", "wrap", `${place(row)}\n${row.source.split(/[\\/]/).pop()}`),
      element("td", "wrap", `${row.worst.kind}: ${row.reason}\n${culprit.contrast}`),
    ), row));
  }
  for (const skip of data.skips) {
    const why = `It ${skip.reason}${skip.detail && ` (${skip.detail})`}`;
    $("#skips tbody").append(element(
      "tr", "", element("td", "code", skip.op), element("td", "number", String(skip.calls)), element("td", "", why)));
  }
}

// Three lanes from the bottom up: calls that pass, warnings, and failures. So a healthy run has nothing above
// the lowest lane, however near to its tolerance a right kernel comes.
function drawChart() {
  const chart = $("#chart");
  const add = (tag, attributes, text, parent = chart) => drawIn(parent, tag, attributes, text);
  const [left, right, top, bottom] = [150, 1185, 8, 288];
  const lanes = { pass: [bottom, 218], warn: [218, 148], fail: [148, top] };
  const points = data.points.map((position) => data.rows[position]);
  const last = points.reduce((most, row) => Math.max(most, row.index), 1);
  const x = (index) => left + 10 + (index / last) * (right - left - 20);
  const within = (lane, share) => lanes[lane][0] + (lanes[lane][1] - lanes[lane][0]) * share;
  const failure = (power) => within("fail", 0.08 + (0.62 * Math.min(power, 4)) / 4);
  const [unmeasured, harmful, harmless] = [within("fail", 0.9), within("warn", 0.72), within("warn", 0.28)];

  function y(row) {
    const ratio = row.worst.ratio ?? 0;
    if (row.status === "pass") return within("pass", 0.1 + 0.5 * Math.min(ratio, 1));
    // An error that is excused is still drawn at its true size.
    if (ratio > 1 && !row.harms) return failure(Math.log10(ratio));
    return row.status === "fail" ? unmeasured : row.harms ? harmful : harmless;
  }

  for (const [name, [low, high]] of Object.entries(lanes)) {
    const isEmpty = !data.statuses[name];
    add("rect", { x: left, y: high, width: right - left, height: low - high, class: `lane ${isEmpty ? "" : name}` });
    if (isEmpty && name !== "pass") {
      const words = name === "fail" ? "no failures" : "no warnings";
      add("text", { x: (left + right) / 2, y: (low + high) / 2 + 4, "text-anchor": "middle" }, words);
    }
  }
  add("line", { x1: left, x2: right, y1: lanes.fail[0], y2: lanes.fail[0], class: "limit" });
  for (const [height, label] of [
    [unmeasured, "NaN, shape or dtype"], [failure(4), "≥ 10,000× tolerance"], [failure(2), "100× tolerance"],
    [failure(0), "1× tolerance"], [harmful, "NaN or inf does harm"], [harmless, "precision is lost"],
    [within("pass", 0.35), "within tolerance"],
  ]) add("text", { x: left - 8, y: height + 4, "text-anchor": "end" }, label);
  let [labelled, step] = [-Infinity, null];
  for (const row of points.filter((point) => point.rank === points[0].rank)) {
    if (row.step !== step && x(row.index) - labelled > 80 && x(row.index) < right - 40) {
      labelled = x(row.index);
      add("line", { x1: labelled, x2: labelled, y1: top, y2: bottom + 10 });
      add("text", { x: labelled + 3, y: bottom + 22 }, `step ${row.step}`);
      step = row.step;
    }
  }
  for (const row of points.sort((a, b) => SEVERITY[a.status] - SEVERITY[b.status])) {
    const className = row.status + (row.harms ? " harms" : "");
    const dot = add("circle", { cx: x(row.index), cy: y(row), r: row.status === "pass" ? 2 : 5, class: className });
    add("title", {}, `#${row.index} ${row.op}\n${place(row)}\n${row.reason}`, dot);
    dot.addEventListener("click", () => showDetail(row));
  }
  const each = data.callsPerPoint > 1 ? `the worst of ${data.callsPerPoint} calls` : "a call";
  $("#chart-hint").textContent = `Each dot is ${each}. Click a dot or a row for its figures and call stack.`;
}

// Heading, class, value, and how to show the value.
const COLUMNS = [
  ["#", "number", (row) => row.index],
  ["Status", "", (row) => SEVERITY[row.status], (_, row) => element("span", row.status, row.status)],
  ["Op", "code wrap", (row) => row.op],
  ["Module", "wrap", (row) => row.module],
  ["Phase", "", (row) => row.phase],
  ["Step", "number", (row) => row.step],
  ["Rank", "number", (row) => row.rank],
  ["Dtype", "", (row) => row.worst.dtype],
  ["Error / tol.", "number", (row) => row.worst.ratio, (value, row) => figure(row.harms && !value ? null : value)],
  ["Max abs", "number", (row) => row.worst.max_abs_error, (value) => figure(value)],
  ["Cosine", "number", (row) => row.worst.cosine, (value) => figure(value, 6)],
];
const view = { column: 1, descending: true, limit: PAGE_SIZE };

function drawCalls() {
  const words = $("#search").value.toLowerCase().split(/\s+/);
  const chosen = FACETS.map((name) => [name, $(`#${name}`).value]).filter(([, value]) => value);
  const rows = data.rows.filter((row) =>
    words.every((word) => row.text.includes(word)) && chosen.every(([name, value]) => String(row[name]) === value));
  const value = (row) => COLUMNS[view.column][2](row) ?? -Infinity;
  rows.sort((a, b) => ((value(a) > value(b)) - (value(a) < value(b))) * (view.descending ? -1 : 1));
  $("#calls tbody").replaceChildren(...rows.slice(0, view.limit).map((row) => opensDetail(element(
    "tr", "", ...COLUMNS.map(([, className, get, show = String]) => element("td", className, show(get(row), row))),
  ), row)));
  document.querySelectorAll("#calls th").forEach((cell, column) => {
    cell.ariaSort = column !== view.column ? null : view.descending ? "descending" : "ascending";
  });
  const omitted = data.checked - data.rows.length;
  $("#count").textContent = `${rows.length} of ${data.rows.length} calls` +
    (omitted ? `; ${omitted} more are only in the run's files` : "");
  $("#more").hidden = rows.length <= view.limit;
}

function setUpCalls() {
  COLUMNS.forEach(([heading, className], column) => {
    const button = element("button", "", heading);
    button.addEventListener("click", () => {
      view.descending = column === view.column ? !view.descending : column > 0 && className === "number";
      view.column = column;
      drawCalls();
    });
    $("#calls thead tr").append(element("th", className === "number" ? className : "", button));
  });
  for (const name of FACETS) {
    const values = [...new Set(data.rows.map((row) => row[name]))].filter((value) => value !== "");
    for (const value of values.sort((a, b) => (a > b) - (a < b))) {
      $(`#${name}`).append(new Option(typeof value === "number" ? `${name} ${value}` : value, value));
    }
  }
  const redraw = (limit) => {
    view.limit = limit;
    drawCalls();
  };
  $("#search").addEventListener("input", () => redraw(PAGE_SIZE));
  for (const name of FACETS) $(`#${name}`).addEventListener("change", () => redraw(PAGE_SIZE));
  $("#more").addEventListener("click", () => redraw(view.limit + 5 * PAGE_SIZE));
  drawCalls();
}

drawSummary();
drawChart();
setUpCalls();
