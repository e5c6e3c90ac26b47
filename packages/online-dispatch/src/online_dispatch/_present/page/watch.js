const CURVES = { loss: "Loss", gradient: "Gradient's norm", update: "Update, root mean square" };
const [LEFT, RIGHT, TOP, BOTTOM] = [300, 1185, 10, 110];
const track = () => data.tracks[$("#rank").value];

function drawAlarms() {
  document.title = $("#title").textContent = `online-dispatch: ${data.title}`;
  $("#headline").textContent = data.headline;
  $("#headline").className = data.alarms.length || !data.tracks.length ? "fail" : "";
  $("#notes").append(...data.notes.map((note) => element("p", "", `Note: ${note}`)));
  $("#alarms-section").hidden = !data.alarms.length;
  for (const alarm of data.alarms) {
    const others = alarm.others.length ? ` It also shows on rank ${alarm.others.join(", ")}.` : "";
    $("#alarms tbody").append(element(
      "tr", "",
      element("td", "number", String(alarm.step)),
      element("td", "number", String(alarm.rank)),
      element("td", alarm.kind === "nan" ? "fail" : "warn", alarm.reason),
      element("td", "wrap", `${alarm.detail}.${others}`, element("pre", "hint", alarm.command)),
    ));
  }
}

// A value is a number, null where there is none, or "nan" for NaN and inf.
function drawCurve(name, title) {
  const { steps, [name]: values } = track();
  const chart = $("#curves").appendChild(document.createElementNS("http://www.w3.org/2000/svg", "svg"));
  chart.id = name;
  chart.setAttribute("viewBox", "0 0 1200 135");
  chart.setAttribute("role", "img");
  chart.ariaLabel = title;
  const numbers = values.filter((value) => typeof value === "number");
  const [low, high] = [Math.min(...numbers), Math.max(...numbers)];
  const isLogarithmic = low > 0 && high > 20 * low;
  const scale = isLogarithmic ? Math.log10 : (value) => value;
  const width = (RIGHT - LEFT) / steps.length;
  const x = (position) => LEFT + (position + 0.5) * width;
  const y = (value) => BOTTOM - (BOTTOM - TOP) * (high > low ? (scale(value) - scale(low)) / (scale(high) - scale(low)) : 0.5);

  drawIn(chart, "text", { x: 0, y: 56, "font-weight": 600 }, title);
  drawIn(chart, "text", { x: 0, y: 72 }, numbers.length ? (isLogarithmic ? "logarithmic" : "") : "no values");
  for (const value of numbers.length ? new Set([low, high]) : []) {
    drawIn(chart, "line", { x1: LEFT, x2: RIGHT, y1: y(value), y2: y(value) });
    drawIn(chart, "text", { x: LEFT - 8, y: y(value) + 4, "text-anchor": "end" }, figure(value));
  }
  for (let position = 0; position < steps.length; position += Math.ceil(steps.length / 8)) {
    drawIn(chart, "text", { x: x(position), y: BOTTOM + 18, "text-anchor": "middle" }, String(steps[position]));
  }
  let path = "";
  values.forEach((value, position) => {
    const [before, after] = [values[position - 1], values[position + 1]].map((other) => typeof other === "number");
    if (value === "nan") {
      drawIn(chart, "rect", { x: LEFT + position * width, y: TOP, width, height: BOTTOM - TOP, class: "spoilt" });
    } else if (value !== null && (before || after)) {
      path += `${before ? "L" : "M"}${x(position).toFixed(1)} ${y(value).toFixed(1)}`;
    } else if (value !== null) {
      drawIn(chart, "circle", { cx: x(position), cy: y(value), r: 2.5, class: "lone" });
    }
  });
  for (const alarm of data.alarms) {
    const at = x(Math.max(steps.findLastIndex((step) => step <= alarm.step), 0));
    drawIn(chart, "line", { x1: at, x2: at, y1: 0, y2: BOTTOM + 4, class: "alarm" });
  }
  drawIn(chart, "path", { d: path, class: "curve" });
}

// A cell is a digit for how far the figure is above its usual size, "x" for NaN or inf, or a space.
function drawModules() {
  const { steps, [$("#figure").value]: rows } = track();
  const style = getComputedStyle(document.body);
  const culprits = new Set(data.alarms.map((alarm) => alarm.module));
  $("#heat").replaceChildren(...rows.flatMap(({ name, usual, largest, cells }) => {
    const canvas = Object.assign(element("canvas", ""), { width: steps.length, height: 1 });
    const pen = canvas.getContext("2d");
    [...cells].forEach((cell, position) => {
      if (cell === " ") return;
      pen.fillStyle = style.getPropertyValue(cell === "x" ? "--fail" : cell > 0 ? "--warn" : "--pass");
      pen.globalAlpha = cell === "x" ? 1 : cell > 0 ? 0.25 + (0.75 * cell) / 9 : 0.15;
      pen.fillRect(position, 0, 1, 1);
    });
    const label = element("span", culprits.has(name) ? "code fail" : "code", element("bdi", "", name));
    label.title = canvas.title = `${name}: usually ${figure(usual)}, at most ${figure(largest)}`;
    return [label, canvas];
  }));
  $("#heat-hint").textContent = "Blue is a module's usual size. Orange is over 3 times that, and deepest at " +
    "1,000 times. Red is NaN or inf. Modules are in the order in which they return.";
}

function drawTrack() {
  $("#curves").replaceChildren();
  for (const [name, title] of Object.entries(CURVES)) drawCurve(name, title);
  const each = track().width > 1 ? `Each point is the largest of ${track().width} steps. ` : "";
  $("#curves-hint").textContent = `${each}A dashed line is an alarm, and a red band is NaN or inf.`;
  drawModules();
}

drawAlarms();
if (data.tracks.length) {
  data.tracks.forEach((each, position) => $("#rank").append(new Option(each.name, position)));
  $("#rank").hidden = data.tracks.length < 2;
  $("#rank").addEventListener("change", drawTrack);
  $("#figure").addEventListener("change", drawModules);
  drawTrack();
}
