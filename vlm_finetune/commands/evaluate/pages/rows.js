// Draws the list of rows, with its filters. Only one page of rows is in the document at a time.
// Users' text is only ever added as text nodes, so it cannot become HTML.
"use strict";
const PAGE_ROWS = 50;
const data = JSON.parse(document.getElementById("data").textContent);
const form = document.getElementById("filters"), controls = form.elements;
const list = document.getElementById("list"), viewer = document.getElementById("viewer");
let matching = [], page = 0, cell = null;

// Create an element. Children that are false, null or empty are left out.
function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.flat().filter((child) => child || child === 0));
  return element;
}

// Rows can have no score at all, as when their only reward failed.
const chosenScore = () => data.scores[controls.score.value] ?? {};
const answerOf = (row) => row.answers[controls.model.value];
const valueOf = (row, answer = answerOf(row)) => answer.scores[chosenScore().name];
// A higher quality is better. An improvement is over the first model, or over the second if the first is chosen.
const qualityOf = (row, answer) => chosenScore().sign * valueOf(row, answer);
const improvementOf = (row) => qualityOf(row) - qualityOf(row, row.answers[controls.model.value === "0" ? 1 : 0]);
const formatted = (score, value) => (value === null ? "NaN" : score.isShare ? `${(100 * value).toFixed(1)}%` : value.toFixed(3));

// The choices of the Show menu: [title, test, key]. A choice with a key is offered only if some row has that key.
const KINDS = {
  all: ["All rows", () => true],
  wrong: ["Wrong", (row) => answerOf(row).right === false],
  right: ["Right", (row) => answerOf(row).right],
  changed: ["Answers differ", (row) => row.changed],
  better: ["Got better", (row) => improvementOf(row) > 0],
  worse: ["Got worse", (row) => improvementOf(row) < 0],
  cut: ["Cut at the token limit", (row) => answerOf(row).cut, "cut"],
  loops: ["Loops", (row) => answerOf(row).loops, "loops"],
  seen: ["Seen in training", (row) => answerOf(row).seen, "seen"],
  conflict: ["Conflicting labels", (row) => row.conflict, "conflict"],
};
// The choices of the Order menu: [title, sort keys, key]. The rows with the lowest sort keys come first.
const ORDERS = {
  worst: ["Worst first", (row) => [qualityOf(row), answerOf(row).scores.chrf]],
  gain: ["Most improved first", (row) => [-improvementOf(row)]],
  drop: ["Most worsened first", (row) => [improvementOf(row)]],
  suspect: ["Suspect labels first", (row) => [-row.disagreement, -answerOf(row).scores.loss], "disagreement"],
  unsure: ["Least confident first", (row) => [answerOf(row).confidence], "confidence"],
  file: ["As in the file", (row) => [controls.kind.value === "conflict" ? row.conflict : 0]],
};

// Fill a menu, and hide it if it leaves nothing to choose.
function offer(select, entries) {
  select.append(...entries.map(([value, text]) => new Option(text, value)));
  select.parentElement.hidden = select.length < 2;
}

function offered(table) {
  const has = (key) => data.rows.some((row) => row[key] || row.answers.some((answer) => answer[key]));
  return Object.entries(table).filter(([, entry]) => !entry[2] || has(entry[2])).map(([key, entry]) => [key, entry[0]]);
}

function textOf(row) {
  const paths = row.images.map((number) => data.images[number].path);
  const answers = row.answers.map((answer) => answer.answer);
  return (row.text ??= [row.row, row.question, ...row.accepted, ...answers, ...paths].join("\n").toLowerCase());
}

// Select and sort the rows as the form says, and show the first page.
function filter() {
  const words = controls.search.value.toLowerCase().split(/\s+/).filter(Boolean), field = controls.field.value;
  const unit = chosenScore().isShare ? 100 : 1, [least, most] = [controls.least.valueAsNumber, controls.most.valueAsNumber];
  const scaled = (row) => Number((unit * valueOf(row)).toFixed(4));
  const kept = data.rows.filter((row) =>
    KINDS[controls.kind.value][1](row) &&
    (Number.isNaN(least) || scaled(row) >= least) &&
    (Number.isNaN(most) || scaled(row) <= most) &&
    (!field || answerOf(row).fields.some(([name]) => `.${name}` === field)) &&
    (!cell || String(row.cell) === cell.value) &&
    words.every((word) => textOf(row).includes(word)));
  // A row that the score does not apply to comes last.
  const keysOf = (row) => ORDERS[controls.order.value][1](row).map((key) => (Number.isFinite(key) ? key : Number.MAX_VALUE));
  const keyed = kept.map((row) => [keysOf(row), row]);
  matching = keyed.sort(([a], [b]) => a[0] - b[0] || a[1] - b[1] || 0).map(([, row]) => row);
  document.getElementById("unit").textContent = unit === 100 ? "%" : "";
  turnTo(0);
}

function turnTo(number) {
  page = number;
  const first = page * PAGE_ROWS, shown = matching.slice(first, first + PAGE_ROWS);
  const count = (value) => value.toLocaleString("en");
  const range = shown.length ? `${count(first + 1)} to ${count(first + shown.length)} of ${count(matching.length)}` : "No row matches";
  const whole = matching.length < data.rows.length ? `, out of ${count(data.rows.length)}` : "";
  list.replaceChildren(...shown.map(article));
  for (const pager of document.querySelectorAll(".pager")) {
    const [status, back, on] = pager.children;
    status.textContent = range + whole + (cell ? `: ${cell.title}` : "");
    [back.disabled, on.disabled] = [page === 0, first + PAGE_ROWS >= matching.length];
  }
}

// Return the reference boxes and the chosen model's boxes for the row's image at this position.
function boxesOf(row, position) {
  if (position !== row.boxImage) return [];
  const drawn = (kind) => (box) => ({ ...box, kind: box.crowd || box.difficult ? "ignored" : kind });
  return [...row.boxes.map(drawn("labelled")), ...(answerOf(row).boxes ?? []).map(drawn("found"))];
}

function outline(image, { label, kind, xyxy: [left, top, right, bottom] }) {
  const element = make("div", { className: `box ${kind}`, title: label }, make("span", {}, label));
  const [across, down] = [image.width, image.height].map((side) => (pixels) => `${(100 * pixels) / side}%`);
  Object.assign(element.style, { left: across(left), top: down(top), width: across(right - left), height: down(bottom - top) });
  return element;
}

function picture(image, boxes) {
  if (!image.address) return make("p", { className: "note" }, `${image.path} cannot be decoded.`);
  return make("div", { className: "picture" }, make("img", { src: image.address, alt: image.path }), boxes.map((box) => outline(image, box)));
}

function enlarge(image, boxes) {
  const link = make("a", { href: image.link, target: "_blank" }, image.path);
  viewer.replaceChildren(make("p", { className: "note" }, link, `, ${image.width} × ${image.height}`), picture(image, boxes));
  viewer.style.setProperty("--shape", image.width / image.height);
  viewer.showModal();
}

function fieldTable(fields) {
  const value = (text) => make("td", { dir: "auto" }, text ?? make("em", { className: "note" }, "absent"));
  const head = make("tr", {}, ["Field", "Reference", "Answer"].map((title) => make("th", {}, title)));
  const lines = fields.map(([name, ...values]) => make("tr", {}, make("td", {}, name), values.map(value)));
  return make("table", { className: "fields" }, head, lines);
}

function answerLines(row, answer, number) {
  const isChosen = answer === answerOf(row), mark = (text) => make("span", { className: "mark" }, text);
  const scores = data.scores.filter((score) => [chosenScore().name, "loss"].includes(score.name) && score.name in answer.scores);
  const metrics = scores.map((score) => `${score.label} ${formatted(score, answer.scores[score.name])}`);
  const [style, sign] = { true: ["better", "✓ "], false: ["worse", "✗ "], null: ["", ""] }[answer.right];
  if ("confidence" in answer) metrics.push(`Confidence ${answer.confidence.toPrecision(3)}`);
  return [
    make("dt", { className: style }, sign + data.models[number]),
    make("dd", { className: "answer" },
      make("div", { dir: "auto", className: isChosen ? "text leading" : "text" }, answer.answer || make("em", { className: "note" }, "empty")),
      make("div", { className: "note" }, answer.cut && mark("cut at the token limit"), answer.loops && mark("loops"),
        answer.seen && mark("seen in training"), metrics.join(" · ")),
      isChosen && answer.fields.length > 0 && fieldTable(answer.fields)),
  ];
}

function article(row) {
  const line = (title, text) => [make("dt", {}, title), make("dd", { dir: "auto", className: "text" }, text)];
  const buttons = row.images.map((number) => data.images[number]).map((image, at) =>
    make("button", { title: "Enlarge", onclick: () => enlarge(image, boxesOf(row, at)) }, picture(image, boxesOf(row, at))));
  if (row.boxes) buttons.push(make("figcaption", { className: "note" }, `Dashed: the reference. Solid: ${data.models[controls.model.value]}.`));
  const location = make("dd", { className: "note" }, row.row, row.disagreement > 0 && ` · Disagreement ${row.disagreement.toPrecision(2)} `,
    row.conflict && make("span", { className: "mark" }, "another row has this input and a different label"));
  return make("article", {}, buttons.length > 0 && make("figure", {}, buttons), make("dl", {},
    line("Question", row.question), row.accepted.flatMap((text, number) => line(number ? "or" : "Reference", text)),
    row.answers.flatMap((answer, number) => answerLines(row, answer, number)), make("dt", { className: "note" }, "Row"), location));
}

// Select a cell of the confusion matrix, or unselect it if it is already selected.
function choose(button) {
  cell?.setAttribute("aria-pressed", false);
  cell = button === cell ? null : button;
  cell?.setAttribute("aria-pressed", true);
}

// Reset the form to these values, and show the rows.
function start(values) {
  form.reset();
  choose(null);
  for (const [name, value] of Object.entries({ model: data.focus, ...values })) controls[name].value = value;
  filter();
}

const fieldNames = new Set(data.rows.flatMap((row) => row.answers.flatMap((answer) => answer.fields.map(([name]) => name))));
offer(controls.model, [...data.models.entries()]);
offer(controls.kind, offered(KINDS));
offer(controls.order, offered(ORDERS));
offer(controls.score, data.scores.map((score, number) => [number, score.label]));
offer(controls.field, [["", "Any or none"], ...[...fieldNames].sort().map((name) => [`.${name}`, name])]);
form.oninput = filter;
form.onsubmit = (event) => event.preventDefault();
controls.clear.onclick = () => start({});
viewer.onclick = (event) => event.target.closest("a") || viewer.close();
for (const pager of document.querySelectorAll(".pager")) {
  const turn = (by) => () => { turnTo(page + by); form.scrollIntoView(); };
  [pager.children[1].onclick, pager.children[2].onclick] = [turn(-1), turn(1)];
}
for (const button of document.querySelectorAll(".matrix button")) {
  button.onclick = () => { choose(button); filter(); form.scrollIntoView(); };
}
for (const button of document.querySelectorAll("button[data-start]")) {
  button.onclick = () => { start(JSON.parse(button.dataset.start)); form.scrollIntoView(); };
}
start(data.start);
