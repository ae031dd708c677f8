// Draws the list of rows, with its filters. Only one page of rows is in the document at a time.
// Users' text is only ever added as text nodes, so it cannot become HTML.
"use strict";
const PAGE_ROWS = 50;
const data = JSON.parse(document.getElementById("data").textContent);
const form = document.getElementById("filters"), controls = form.elements;
const list = document.getElementById("list"), viewer = document.getElementById("viewer");
const cellButtons = document.querySelectorAll(".matrix button");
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
const rounded = (score, value) => (value == null ? "NaN" : score.isShare ? (100 * value).toFixed(1) : value.toFixed(3));
const formatted = (score, value) => rounded(score, value) + (score.isShare ? "%" : "");
// A probability near 1 gets as many digits as it needs to differ from 1.
const probability = (value) => String(Number(value?.toPrecision(Math.min(Math.max(3, 2 - Math.log10(1 - value) || 3), 15))));

// Return the confidence of the whole answer or of the chosen field. A field that the answer lacks is below every threshold.
function confidenceOf(row) {
  const answer = answerOf(row), name = controls.part.value.slice(1);
  if (!controls.part.value) return answer.confidence;
  return answer.field_confidence?.[name] ?? (answer.fields.some(([differing]) => differing === name) ? -1 : undefined);
}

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
  unsure: ["Least confident first", (row) => [confidenceOf(row)], "confidence"],
  file: ["As in the file", (row) => [controls.kind.value === "conflict" ? row.conflict : 0]],
};

// Fill a menu, and hide it if it leaves nothing to choose.
function offer(select, entries) {
  select.append(...entries.map(([value, text]) => new Option(text, value)));
  select.parentElement.hidden = select.length < 2;
}

const has = (key) => data.rows.some((row) => row[key] || row.answers.some((answer) => answer[key]));

function offered(table) {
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
  const [least, most, below] = [controls.least, controls.most, controls.below].map((input) => input.valueAsNumber);
  const shown = (row) => Number(rounded(chosenScore(), valueOf(row)));
  const kept = data.rows.filter((row) =>
    KINDS[controls.kind.value][1](row) &&
    (Number.isNaN(least) || shown(row) >= least) &&
    (Number.isNaN(most) || shown(row) <= most) &&
    (Number.isNaN(below) || confidenceOf(row) < below) &&
    (!field || answerOf(row).fields.some(([name]) => `.${name}` === field)) &&
    (!cell || String(answerOf(row).cell) === cell.value) &&
    words.every((word) => textOf(row).includes(word)));
  // A row that the score does not apply to comes last.
  const keysOf = (row) => ORDERS[controls.order.value][1](row).map((key) => (Number.isFinite(key) ? key : Number.MAX_VALUE));
  const keyed = kept.map((row) => [keysOf(row), row]);
  matching = keyed.sort(([a], [b]) => a[0] - b[0] || a[1] - b[1] || 0).map(([, row]) => row);
  document.getElementById("unit").textContent = chosenScore().isShare ? "%" : "";
  for (const matrix of document.querySelectorAll("[data-model]")) matrix.hidden = matrix.dataset.model !== controls.model.value;
  for (const button of cellButtons) button.ariaPressed = button.value === cell?.value;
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

function outline({ label, kind, xyxy }) {
  const style = xyxy.map((pixels, at) => `--${["left", "top", "right", "bottom"][at]}: ${pixels}`).join("; ");
  return make("div", { className: `box ${kind}`, style }, make("span", {}, label));
}

function picture(image, boxes) {
  if (!image.address) return make("p", { className: "note" }, `${image.path} cannot be decoded.`);
  const style = `--width: ${image.width}; --height: ${image.height}`;
  return make("div", { className: "picture", style }, make("img", { src: image.address, alt: image.path }), boxes.map(outline));
}

// Return the address of the original file. Only a page that is itself a file may open that, so others open their own copy.
function linkTo(image) {
  if (location.protocol === "file:" || !image.address) return image.link;
  const bytes = Uint8Array.from(atob(image.address.split(",")[1]), (character) => character.charCodeAt(0));
  return (image.copy ??= URL.createObjectURL(new Blob([bytes], { type: "image/jpeg" })));
}

function enlarge(image, boxes) {
  const link = make("a", { href: linkTo(image), target: "_blank" }, image.path);
  viewer.replaceChildren(make("p", { className: "note" }, link, `, ${image.width} × ${image.height}`), picture(image, boxes));
  viewer.style.setProperty("--shape", image.width / image.height);
  viewer.showModal();
}

// Draw a bar for each [name, probability]. The names in `wrong` are marked.
function meters(title, entries = [], wrong = []) {
  const line = ([name, value]) => [
    make("span", { dir: "auto", className: wrong.includes(name) ? "worse" : "" }, wrong.includes(name) && "✗ ", name),
    make("meter", { value: value ?? 0, ariaLabel: name }), make("span", {}, probability(value)),
  ];
  return entries.length > 0 && make("div", { className: "meters" }, make("span", { className: "note" }, title), entries.flatMap(line));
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
  if ("confidence" in answer) metrics.push(`Confidence ${probability(answer.confidence)}`);
  return [
    make("dt", { className: style }, sign + data.models[number]),
    make("dd", { className: "answer" },
      make("div", { dir: "auto", className: isChosen ? "text leading" : "text" }, answer.answer || make("em", { className: "note" }, "empty")),
      make("div", { className: "note" }, answer.cut && mark("cut at the token limit"), answer.loops && mark("loops"),
        answer.seen && mark("seen in training"), metrics.join(" · ")),
      isChosen && [
        answer.fields.length > 0 && fieldTable(answer.fields),
        meters("The most probable choices", answer.probabilities),
        meters("The confidence of each field", Object.entries(answer.field_confidence ?? {}), answer.fields.map(([name]) => name)),
      ]),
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

// Reset the form to these values, select this cell of the confusion matrix or none, and show the rows.
function start(values, chosenCell = null) {
  form.reset();
  cell = chosenCell;
  for (const [name, value] of Object.entries({ model: data.focus, ...values })) controls[name].value = value;
  filter();
}

// Return a menu's entries for the fields that some answer has. The dot keeps a field without a name apart from no field.
function fieldEntries(namesOf) {
  const names = new Set(data.rows.flatMap((row) => row.answers.flatMap(namesOf)));
  return [...names].sort().map((name) => [`.${name}`, name]);
}

offer(controls.model, [...data.models.entries()]);
offer(controls.kind, offered(KINDS));
offer(controls.order, offered(ORDERS));
offer(controls.score, data.scores.map((score, number) => [number, score.label]));
offer(controls.field, [["", "Any or none"], ...fieldEntries((answer) => answer.fields.map(([name]) => name))]);
offer(controls.part, [["", "The whole answer"], ...fieldEntries((answer) => Object.keys(answer.field_confidence ?? {}))]);
controls.confidence.hidden = !has("confidence");
controls.score.oninput = () => (controls.least.value = controls.most.value = "");
form.oninput = filter;
form.onsubmit = (event) => event.preventDefault();
controls.clear.onclick = () => start({});
viewer.onclick = (event) => event.target.closest("a") || viewer.close();
for (const pager of document.querySelectorAll(".pager")) {
  const turn = (by) => () => { turnTo(page + by); form.scrollIntoView(); };
  [pager.children[1].onclick, pager.children[2].onclick] = [turn(-1), turn(1)];
}
for (const button of cellButtons) {
  button.onclick = () => { start({ model: controls.model.value }, button.value === cell?.value ? null : button); form.scrollIntoView(); };
}
for (const button of document.querySelectorAll("button[data-start]")) {
  button.onclick = () => { start(JSON.parse(button.dataset.start)); form.scrollIntoView(); };
}
start(data.start);
