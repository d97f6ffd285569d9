"use strict";
// Draws one job. Text from the job enters the page only as text nodes, and never reaches the chart library.

const SPENDING = {
  training: ["Training", "#1f8a56"],
  starting: ["Starting", "#3273d9"],
  redoing: ["Redoing lost steps", "#cf3f3f"],
  other: ["Validation, samples, export and hangs", "#98a2b3"],
};
const PHASES = {
  start: "#9dbcf0", gang: "#c4a8e8", bench: "#7d5bd0", download: "#58b6c9", cache: "#2a8796", load: "#3273d9",
  train: "#1f8a56", validate: "#e08a1e", sample: "#d9669f", export: "#6b7686", upload: "#98a2b3",
};
const ATTEMPT_COLOURS = ["#3273d9", "#1f8a56", "#7d5bd0", "#2a8796", "#d9669f"];

function element(name, properties, ...children) {
  const made = Object.assign(document.createElement(name), properties);
  made.append(...children.flat().filter((child) => child !== null && child !== undefined && child !== false));
  return made;
}
const text = (content, className = "") => element("span", { className: `text ${className}` }, content);
const badge = (word) => element("span", { className: `badge ${word}` }, word);
const section = (title, ...content) => element("section", {}, element("h2", {}, title), ...content);
const figure = (value) => (value === null || value === undefined ? "–" : String(Number(value.toPrecision(4))));
const size = (bytes) => (bytes < 1e6 ? `${figure(bytes / 1e3)} kB` : `${figure(bytes / 1e6)} MB`);
const dollars = (value) => `$${value.toFixed(value < 1 ? 4 : 2)}`;
const when = (time) => new Date(1000 * time).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });
const condition = (status) => status.health ?? status.state ?? "unreadable";

function duration(seconds) {
  if (seconds < 60) return `${seconds.toFixed(1)} s`;
  const [large, small, units] = seconds < 3600 ? [60, 1, ["min", "s"]] : [3600, 60, ["h", "min"]];
  return `${Math.floor(seconds / large)} ${units[0]} ${Math.floor((seconds % large) / small)} ${units[1]}`;
}

function table(headings, rows, className = "") {
  const line = (kind, cells) => element("tr", {}, cells.map((cell) => element(kind, {}, cell ?? "–")));
  return element("table", { className }, line("th", headings), rows.map((cells) => line("td", cells)));
}

function tile(label, value, note) {
  return element("div", { className: "tile" }, element("span", {}, label), element("b", {}, value), element("span", {}, note));
}

function tiles({ status, account, attempts, validations, losses }) {
  const held = validations.length > 1;
  const points = held ? validations : Object.values(losses).flat();
  const count = held ? 1 : Math.ceil(points.length / 10);
  const mean = (some) => (some.some(([, loss]) => loss === null) ? null : some.reduce((sum, [, loss]) => sum + loss, 0) / count);
  const trend = points.length ? `${figure(mean(points.slice(0, count)))} → ${figure(mean(points.slice(-count)))}` : "–";
  const faults = attempts.filter(({ outcome }) => ["crashed", "lost"].includes(outcome)).length;
  const share = account.total_seconds ? Math.round((100 * account.training_seconds) / account.total_seconds) : 0;
  return element(
    "div",
    { className: "tiles" },
    tile("Step", `${status.step} of ${status.total_steps ?? "?"}`, `${status.durable_step} saved`),
    tile(held ? "Validation loss" : "Training loss", trend, held ? "first and last" : "first and last tenth"),
    tile("Attempts", String(attempts.length), `${faults || "none"} died`),
    tile("Time", duration(account.total_seconds), `${share}% of it training`),
    "total_dollars" in account && tile("Cost", dollars(account.total_dollars), `at $${account.price_per_hour} an hour`),
  );
}

function plot(place, traces, layout) {
  const axis = { gridcolor: "#8882", zeroline: false, automargin: true };
  Plotly.react(place, traces, {
    margin: { l: 10, r: 10, t: 10, b: 10 },
    paper_bgcolor: "#0000",
    plot_bgcolor: "#0000",
    font: { family: "system-ui, sans-serif", color: getComputedStyle(document.body).color },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
    uirevision: "kept",
    ...layout,
    xaxis: { ...axis, ...layout.xaxis },
    yaxis: { ...axis, ...layout.yaxis },
  }, { responsive: true, displayModeBar: false });
}

function plotLosses(place, { losses, validations }) {
  const line = (points) => ({ x: points.map(([step]) => step), y: points.map(([, loss]) => loss) });
  const attempts = Object.entries(losses);
  const traces = attempts.map(([number, points], index) => ({
    ...line(points),
    name: `attempt ${Number(number)}`,
    showlegend: attempts.length <= 8,
    mode: points.length > 1 ? "lines" : "markers",
    line: { width: 1.5, color: ATTEMPT_COLOURS[index % ATTEMPT_COLOURS.length] },
  }));
  traces.push({ ...line(validations), name: "validation", mode: "lines+markers", line: { width: 2.5, color: PHASES.validate } });
  plot(place, traces, { height: 300, xaxis: { title: { text: "step" } }, yaxis: { title: { text: "loss" } } });
}

function plotTimeline(place, attempts) {
  const last = attempts.at(-1);
  const span = last.began + last.seconds - attempts[0].began;
  const [unit, scale] = span > 7200 ? ["hours", 3600] : span > 300 ? ["minutes", 60] : ["seconds", 1];
  const reached = attempts.map(({ began }) => (began - attempts[0].began) / scale);
  const traces = Object.entries(PHASES).map(([name, color]) => {
    const x = attempts.map(({ phases }) => (phases[name] ?? 0) / scale);
    const base = [...reached];
    x.forEach((length, index) => (reached[index] += length));
    const y = attempts.map(({ number }) => `attempt ${Number(number)}`);
    const hovertemplate = `%{customdata:.1f} ${unit}`;
    return { type: "bar", orientation: "h", name, x, y, base, customdata: x, hovertemplate, marker: { color } };
  });
  plot(place, traces.filter(({ x }) => x.some(Boolean)), {
    height: 120 + 26 * Math.min(attempts.length, 20),
    barmode: "overlay",
    xaxis: { title: { text: `${unit} since the job began; each phase is summed` }, rangemode: "tozero" },
    yaxis: { autorange: "reversed", ticksuffix: " " },
  });
}

function attemptRow({ number, worker, began, seconds, host, from_step, to_step, outcome, error }) {
  const why = error ? `${error.code}: ${error.message}` : outcome === "lost" ? "Its heartbeats stopped" : "";
  return [
    number,
    when(began),
    text(worker),
    host && text(`${host.device}, ${figure(host.tflops)} TFLOPS in ${host.precision}`),
    from_step === undefined ? null : `${from_step} to ${Math.max(from_step, to_step)}`,
    duration(seconds),
    [badge(outcome), " ", text(why)],
  ];
}

function accountOf(account) {
  const priced = "total_dollars" in account;
  const cells = (kind) => [duration(account[`${kind}_seconds`]), ...(priced ? [dollars(account[`${kind}_dollars`])] : [])];
  const kinds = Object.entries(SPENDING);
  const part = ([kind, [, colour]]) => element("div", { style: `flex: ${Number(account[`${kind}_seconds`])}; background: ${colour}` });
  const swatch = (colour) => element("span", { className: "swatch", style: `background: ${colour}` });
  const rows = kinds.map(([kind, [label, colour]]) => [[swatch(colour), label], ...cells(kind)]);
  return [
    element("div", { className: "bar" }, kinds.map(part)),
    table(["", "Time", ...(priced ? ["Cost"] : [])], [...rows, ["Total", ...cells("total")]], "account"),
  ];
}

function samplesOf(samples, picture) {
  const steps = [...new Set(samples.map(({ step }) => step))];
  const prompts = [...new Set(samples.map(({ prompt }) => prompt))];
  const cell = (prompt, step) => {
    const found = samples.find((sample) => sample.prompt === prompt && sample.step === step);
    return found && (found.image ? picture(found.image, prompt) : text(found.text));
  };
  const rows = prompts.map((prompt) => [text(prompt, "quiet"), ...steps.map((step) => cell(prompt, step))]);
  return table(["Prompt", ...steps.map((step) => `Step ${step}`)], rows, "samples");
}

// Returns the function that draws a story. A part is redrawn only when it has changed, so scrolling and zoom stay.
function jobView(main, { picture, actions = () => [], download = (file) => text(file.name) }) {
  const charts = { losses: element("div", { id: "losses" }), timeline: element("div", { id: "timeline" }) };
  const parts = [
    [({ status, model }) => [condition(status), status.phase, status.error, model], ({ status, model }) => [
      element("header", {}, element("h1", {}, status.job_id), badge(condition(status)), text(status.phase, "quiet"),
        text(model, "quiet"), element("div", { className: "actions" }, actions(status))),
      status.error && element("p", { className: "error text" }, `${status.error.code}: ${status.error.message}\n${status.error.advice}`),
    ]],
    [(story) => story, tiles],
    [({ losses, validations }) => Object.keys(losses).length + validations.length > 0,
      ({ losses, validations }) => Object.keys(losses).length + validations.length > 0 && section("Loss", charts.losses)],
    [({ samples }) => samples, ({ samples }) => samples.length > 0 && section("Samples", samplesOf(samples, picture))],
    [({ attempts }) => attempts, ({ attempts }) => attempts.length > 0 && section("Attempts", charts.timeline,
      table(["", "Began", "Worker", "Benchmark", "Steps", "Time", "End"], attempts.map(attemptRow), "attempts"))],
    [({ account }) => account, ({ account }) => section("Account", accountOf(account))],
    [({ warnings }) => warnings, ({ warnings }) => warnings.length > 0 && section("Warnings",
      table(["Attempt", "Code", "Message"], warnings.map(({ attempt, code, message }) => [attempt, code, text(message)])))],
    [({ status }) => status.artifacts, ({ status }) => status.artifacts && section("Files", table(["Name", "Size", "SHA-256"],
      status.artifacts.map((file) => [download(file), size(file.bytes), text(file.sha256, "quiet")])))],
    [({ settings }) => settings, ({ settings }) => Object.keys(settings).length > 0 && section("Settings",
      text(Object.entries(settings).map(([name, value]) => `${name}: ${JSON.stringify(value)}`).join("\n"), "quiet"))],
  ].map(([source, draw]) => ({ source, draw, holder: element("div", {}), drawn: null }));
  main.replaceChildren(...parts.map(({ holder }) => holder));

  return (story) => {
    document.title = `${story.status.job_id} · train-lora`;
    for (const part of parts) {
      const source = JSON.stringify(part.source(story));
      if (source === part.drawn) continue;
      part.holder.replaceChildren(...[part.draw(story)].flat().filter(Boolean));
      part.holder.querySelector("section:has(.samples)")?.scrollTo(1e9, 0); // to the newest
      part.drawn = source;
    }
    if (charts.losses.isConnected) plotLosses(charts.losses, story);
    if (charts.timeline.isConnected) plotTimeline(charts.timeline, story.attempts);
  };
}
