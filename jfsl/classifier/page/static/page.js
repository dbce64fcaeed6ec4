// Users' text only ever goes into text nodes and properties, and never into markup.
const token = new URLSearchParams(location.search).get("token");
const PAGE = Number(document.body.dataset.pageSize);
const KEYS = "1234567890qwertyuiopasdfghjklxcvbm";
const VIEWS = {
  suggested: ["Suggested", "These stand for the most photos that have no label yet.", "Every photo has a label."],
  unsure: ["Least sure", "The guesses with the lowest probability come first.", "There are no guesses yet."],
  unfamiliar: ["Unfamiliar", "These are like none of your examples, and may need a new class.", "No photo looks unfamiliar."],
  suspect: ["Suspect labels", "A fit without these photos gives them another class.", "No label looks wrong."],
  class: ["", "Your examples come first, and then the guesses from the surest.", "This class has no photos."],
};

let view = { name: "suggested", label: "", start: 0, numbers: [], more: false };
let state = null;
let chosen = 0;
// A class keeps its key, whatever happens to the others, and through a reload.
let keyOrder = JSON.parse(sessionStorage.getItem("keys") ?? "[]");
let actions = Promise.resolve();
let lastRefresh = 0;
const saving = new Set();

const $ = (id) => document.getElementById(id);
const count = (number) => number.toLocaleString("en");
const percent = (share) => `${Math.round(100 * share)}%`;
const address = (path, query = []) => `${path}?${new URLSearchParams([["token", token], ...query])}`;
const photoOf = (number) => state?.photos.find((photo) => photo.number === number);

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

async function ask(path, query = [], body = undefined) {
  const options = body && { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(address(path, query), options).catch(() => {
    throw new Error("jfsl label has stopped. Start it again, and open its new address.");
  });
  if (response.ok) return response.json();
  const { error } = await response.json().catch(() => ({}));
  throw new Error(error ?? "The request was refused. Open the address that jfsl label printed last.");
}

function tell(message) {
  Object.assign($("toast"), { textContent: message, hidden: false });
  clearTimeout(tell.timer);
  tell.timer = setTimeout(() => ($("toast").hidden = true), 8000);
}

// Changes reach the file in the order of the keys, however fast those come.
function inOrder(action) {
  actions = actions.then(action).catch((error) => tell(error.message));
}

async function refresh() {
  const mine = ++lastRefresh;
  try {
    const answer = await ask("state", view.numbers.map((number) => ["photo", number]));
    if (mine !== lastRefresh) return;
    state = answer;
    draw();
  } catch (error) {
    $("problems").replaceChildren(element("p", {}, error.message));
  }
}

async function turn(changes = {}) {
  const wanted = { ...view, ...changes };
  const found = await ask(`view/${wanted.name}`, [["start", wanted.start], ["label", wanted.label]]);
  show({ ...wanted, ...found });
}

function show(wanted) {
  view = wanted;
  chosen = 0;
  $("photos").replaceChildren(...view.numbers.map((number, place) => {
    const image = element("img", { src: address(`photo/${number}/small`), alt: "" });
    const onclick = () => (place === chosen ? enlarge() : choose(place));
    return element("figure", { onclick }, image, element("figcaption", {}, "\u00a0"));
  }));
  choose(0);
  refresh();
}

function choose(place) {
  chosen = Math.max(0, Math.min(place, view.numbers.length - 1));
  [...$("photos").children].forEach((tile, own) => tile.classList.toggle("chosen", own === chosen));
  $("photos").children[chosen]?.scrollIntoView({ block: "nearest" });
  if ($("enlarged").open) enlarge();
}

function colour(name) {
  return keyOrder.includes(name) ? `oklch(0.52 0.13 ${250 + 137.5 * keyOrder.indexOf(name)})` : "";
}

function draw() {
  const names = state.classes.map((own) => own.name);
  keyOrder = keyOrder.map((name) => (names.includes(name) ? name : null));
  for (const name of names.filter((own) => !keyOrder.includes(own))) {
    keyOrder[keyOrder.includes(null) ? keyOrder.indexOf(null) : keyOrder.length] = name;
  }
  sessionStorage.setItem("keys", JSON.stringify(keyOrder));
  drawHeader();
  drawClasses();
  drawPhotos();
}

function drawHeader() {
  const { total, ready, heldOut, classes } = state;
  const labelled = classes.reduce((sum, own) => sum + own.labelled, 0);
  const embedded = ready < total ? ` · ${count(ready)} embedded so far` : "";
  $("progress").textContent = `${count(labelled)} of ${count(total)} photos labelled${embedded}`;
  $("accuracy").textContent = heldOut ? `${percent(heldOut.accuracy)} held-out accuracy` : "No held-out accuracy yet";
  $("interval").textContent = heldOut
    ? `95% interval: ${percent(heldOut.low)} to ${percent(heldOut.high)}`
    : "It needs two photos of a class, and two classes.";
  $("held-out").classList.toggle("stale", state.reviewing);
  $("problems").replaceChildren(...state.problems.map((problem) => element("p", {}, problem)));
  $("undo").disabled = !state.canUndo;
}

function drawClasses() {
  const shown = JSON.stringify([state.classes, keyOrder, view.name, view.label]);
  if (shown === drawClasses.shown) return; // Replacing a button would swallow a click on it.
  drawClasses.shown = shown;
  const classes = state.classes.toSorted((a, b) => keyOrder.indexOf(a.name) - keyOrder.indexOf(b.name));
  $("classes").replaceChildren(...classes.map(({ name, labelled, guessed }) => {
    const key = KEYS[keyOrder.indexOf(name)];
    const give = element(
      "button",
      { className: "give", title: `Label the chosen photo as ${name}`, onclick: () => labelChosen(name) },
      ...(key ? [element("kbd", {}, key.toUpperCase())] : []),
      element("span", {}, name),
    );
    const onclick = () => inOrder(() => turn({ name: "class", label: name, start: 0 }));
    const ariaCurrent = view.name === "class" && view.label === name;
    const figures = `${count(labelled)} + ${count(guessed)} ›`;
    give.style.setProperty("--class", colour(name));
    return element("li", {}, give, element("button", { className: "show", title: `Show ${name}`, onclick, ariaCurrent }, figures));
  }));
  $("names").replaceChildren(...classes.map(({ name }) => element("option", { value: name })));
}

function describe({ label, guess, chance, looksLike }) {
  if (label) return [`✓ ${label}`, looksLike ? `${looksLike}?` : ""];
  return guess ? [guess, percent(chance)] : ["No guess yet", ""];
}

function drawPhotos() {
  const [title, purpose, nothing] = VIEWS[view.name];
  $("title").textContent = title || view.label;
  $("purpose").textContent = state.classes.length ? purpose : "Press N, and type the class of the framed photo.";
  $("empty").textContent = view.numbers.length ? "" : state.ready < state.total ? "Embedding the photos…" : nothing;
  for (const button of $("views").children) button.ariaCurrent = button.dataset.view === view.name;
  $("rename").hidden = view.name !== "class";
  $("previous").disabled = !view.start;
  $("next").disabled = !view.more;
  $("accept").disabled = !guessed().length;
  view.numbers.forEach((number, place) => {
    const [photo, tile] = [photoOf(number), $("photos").children[place]];
    if (!photo) return;
    const [words, figure] = describe(photo);
    tile.title = tile.firstChild.alt = photo.name;
    tile.classList.toggle("labelled", Boolean(photo.label));
    tile.classList.toggle("saving", saving.has(number));
    tile.style.setProperty("--class", colour(photo.label || photo.guess));
    tile.lastChild.replaceChildren(element("span", {}, words), element("small", {}, figure));
  });
}

function guessed() {
  return view.numbers.map(photoOf).filter((photo) => photo?.guess && !photo.label && !saving.has(photo.number));
}

// A photo is shown as labelled only once the server has written its label.
function label(pairs) {
  for (const [number] of pairs) saving.add(number);
  if (state) drawPhotos();
  inOrder(async () => {
    try {
      await ask("labels", [], Object.fromEntries(pairs));
      for (const [number, name] of pairs) Object.assign(photoOf(number) ?? {}, { label: name });
    } finally {
      for (const [number] of pairs) saving.delete(number);
      if (state) drawPhotos();
    }
    const finished = view.numbers.every((number) => photoOf(number)?.label);
    if (finished && view.name !== "class" && view.name !== "suspect") await turn();
    else refresh();
  });
}

function labelChosen(name) {
  if (!view.numbers.length) return;
  label([[view.numbers[chosen], name]]);
  const isOpen = (number, place) => place !== chosen && !photoOf(number)?.label && !saving.has(number);
  const later = view.numbers.findIndex((number, place) => place > chosen && isOpen(number, place));
  const next = later < 0 ? view.numbers.findIndex(isOpen) : later;
  if (name) choose(view.name === "class" || next < 0 ? chosen + 1 : next);
}

function accept() {
  if (guessed().length) label(guessed().map((photo) => [photo.number, photo.guess]));
}

function undo() {
  inOrder(async () => {
    const numbers = await ask("undo", [], {});
    if (!numbers.length) return refresh();
    if (!view.numbers.includes(numbers[0])) return show({ ...view, numbers, more: true });
    choose(view.numbers.indexOf(numbers[0]));
    refresh();
  });
}

function leaf(forwards) {
  inOrder(async () => {
    if (forwards ? !view.more : !view.start) return;
    // Labelled photos have left every view but that of their class.
    const stay = (number) => ["class", "suspect"].includes(view.name) || !photoOf(number)?.label;
    await turn({ start: forwards ? view.start + view.numbers.filter(stay).length : Math.max(view.start - PAGE, 0) });
  });
}

async function enlarge() {
  const number = view.numbers[chosen];
  if (number === undefined) return $("enlarged").close();
  const photo = photoOf(number);
  $("large").src = address(`photo/${number}/large`);
  $("caption").replaceChildren(...(photo ? [element("b", {}, describe(photo).join(" ")), element("small", { title: photo.path }, photo.name)] : []));
  if (!$("enlarged").open) $("enlarged").showModal();
  const nearest = await ask(`nearest/${number}`).catch(() => []);
  if (number !== view.numbers[chosen]) return;
  $("nearest").replaceChildren(...nearest.map((own) => element(
    "figure",
    {},
    element("img", { src: address(`photo/${own.number}/small`), alt: "" }),
    element("figcaption", {}, element("span", {}, own.label)),
  )));
}

function onKey(event) {
  const key = event.key.toLowerCase();
  if (event.target.matches("input")) return key === "escape" && event.target.blur();
  if ($("renaming").open || event.altKey || ((event.ctrlKey || event.metaKey) && key !== "z")) return;
  // A button that was reached with Tab keeps its own keys.
  if (["enter", " "].includes(key) && !$("enlarged").open && event.target.matches("button")) return;
  const columns = getComputedStyle($("photos")).gridTemplateColumns.split(" ").length;
  const moves = { arrowleft: -1, arrowright: 1, arrowup: -columns, arrowdown: columns };
  const commands = {
    enter: () => $("enlarged").open || accept(),
    z: undo,
    n: () => ($("enlarged").close(), $("new-name").focus()),
    " ": () => ($("enlarged").open ? $("enlarged").close() : enlarge()),
    backspace: () => labelChosen(""),
    delete: () => labelChosen(""),
    ",": () => leaf(false),
    ".": () => leaf(true),
  };
  const name = key.length === 1 && keyOrder[KEYS.indexOf(key)];
  if (key in moves) choose(chosen + moves[key]);
  else if (!(key in commands || name)) return;
  else if (!event.repeat) name ? labelChosen(name) : commands[key]();
  event.preventDefault();
}

document.addEventListener("keydown", onKey);
document.addEventListener("click", (event) => event.detail && event.target.closest("button")?.blur());
for (const button of $("views").children) {
  button.onclick = () => inOrder(() => turn({ name: button.dataset.view, label: "", start: 0 }));
}
$("accept").onclick = accept;
$("undo").onclick = undo;
$("previous").onclick = () => leaf(false);
$("next").onclick = () => leaf(true);
$("close").onclick = () => $("enlarged").close();
$("cancel").onclick = () => $("renaming").close();
$("new-class").onsubmit = (event) => {
  event.preventDefault();
  labelChosen($("new-name").value.trim());
  event.target.reset();
  document.activeElement.blur();
};
$("rename").onclick = () => {
  $("other-name").value = view.label;
  $("renaming").showModal();
  $("other-name").select();
};
$("rename-form").onsubmit = (event) => {
  event.preventDefault();
  $("renaming").close();
  const old = view.label;
  inOrder(async () => {
    const { name } = await ask("rename", [], { old, new: $("other-name").value });
    if (!keyOrder.includes(name)) keyOrder[keyOrder.indexOf(old)] = name;
    await turn({ label: name, start: 0 });
  });
};
$("save").onclick = async () => {
  $("save").disabled = true;
  tell("Fitting the classifier…");
  await actions;
  await ask("save", [], {}).then(({ message }) => tell(message), (error) => tell(error.message));
  $("save").disabled = false;
};

// Embedding, the review and other tabs all change things meanwhile.
for (;;) {
  if (!view.numbers.length) inOrder(async () => view.numbers.length || turn());
  await actions;
  await refresh();
  await new Promise((resume) => setTimeout(resume, view.numbers.length || state?.ready === state?.total ? 1000 : 200));
}
