// The table and its pages. Whatever is shown follows from the address: see query.js.
import { failure, highlight, render } from "./cells.js";
import { heading } from "./headings.js";
import { change, chips, go, read } from "./query.js";
import { byId, counted, get, make, number, whenSeen } from "./shared.js";

const PAGE = 20;
const TYPING_PAUSE = 250;
const main = document.querySelector("main");
let dataset;
let loaders;
// The query, the position of the first row, and how many rows there are to page through.
let query = new URLSearchParams();
let first = 0;
let total = 0;
let loading = 0;
let leaving = new AbortController();
let scanning = new AbortController();

function say(id, ...messages) {
  byId(id).textContent = messages.filter((message) => message).join(" ");
  byId(id).hidden = !byId(id).textContent;
}

// While a new page has no cells, the columns keep their widths, so that the table stays in place.
function holdWidths(hold) {
  const headings = [...byId("keys").children];
  const widths = headings.map((th) => (hold ? `${th.getBoundingClientRect().width}px` : ""));
  headings.forEach((th, at) => (th.style.minWidth = widths[at]));
}

// The cells of one key that come into view together are fetched together.
function loader(column, signal) {
  let seen = new Map();
  async function load() {
    const cells = [...seen];
    seen = new Map();
    const rows = cells.map(([, row]) => row);
    loading++;
    const found = await get("cells", { key: column.key, rows }, signal).catch((error) => rows.map(() => failure(error)));
    loading--;
    if (signal.aborted) return;
    cells.forEach(([td, row], at) => {
      td.append(render(found[at], { key: column.key, row }, column));
      td.className = "";
    });
    if (!loading) holdWidths(false);
  }
  return (row) => {
    const td = make("td", "pending");
    td.dataset.key = column.name;
    return whenSeen(td, () => seen.set(td, row).size === 1 && queueMicrotask(load));
  };
}

function gapText({ lost, shard }) {
  const what = lost === null ? "An unknown number of datapoints" : counted(lost, "datapoint");
  return `${what}${shard === null ? "" : ` of shard ${String(shard).padStart(6, "0")}`} ${lost === 1 ? "is" : "are"} missing`;
}

function gapRows(at) {
  return dataset.gaps.filter((gap) => gap.at === at && !query.size).map((gap) => {
    const after = at < dataset.length ? " The numbers below go on without them." : "";
    const text = make("div", "", `${gapText(gap)} here.${after}`);
    return make("tr", "lost", Object.assign(make("td", "", text), { colSpan: dataset.keys.length + 1 }));
  });
}

function tableRow(row) {
  const anchor = Object.assign(make("a", "", number(row)), { href: `#${row}`, tabIndex: query.size ? 0 : -1 });
  if (query.size) anchor.title = "Show it among its neighbours";
  const index = Object.assign(make("th", "index", anchor), { scope: "row" });
  return Object.assign(make("tr", "", index, ...loaders.map((load) => load(row))), { row });
}

// Rows that are already there stay, so that a scan's progress does not disturb them.
function showRows(rows) {
  const body = byId("rows");
  const hadFocus = body.contains(document.activeElement);
  const old = new Map([...body.children].map((tr) => [tr.row, tr]));
  const wanted = rows.flatMap((row) => [...gapRows(row), old.get(row) ?? tableRow(row)]);
  if (rows.at(-1) === dataset.length - 1) wanted.push(...gapRows(dataset.length));
  for (const tr of [...body.children].filter((each) => !wanted.includes(each))) {
    // A player that is merely removed keeps its connection.
    for (const player of tr.querySelectorAll("audio, video")) {
      player.removeAttribute("src");
      player.load();
    }
    tr.remove();
  }
  wanted.forEach((tr, at) => body.children[at] === tr || body.insertBefore(tr, body.children[at] ?? null));
  if (hadFocus && !body.contains(document.activeElement)) main.focus();

  // Datapoints count from 0, as in Python, and results from 1.
  const from = first + (query.size ? 1 : 0);
  if (document.activeElement !== byId("index")) byId("index").value = rows.length ? number(from) : "";
  byId("index").ariaLabel = query.size ? "Go to result" : "Go to datapoint";
  byId("shown").textContent = rows.length ? `to ${number(from + rows.length - 1)}` : "";
  byId("first").ariaDisabled = byId("previous").ariaDisabled = first === 0;
  byId("next").ariaDisabled = byId("last").ariaDisabled = first + PAGE >= total;
}

// As in Python, -1 is the last.
function parse(text) {
  const digits = text.replace(/[\s,_]/g, "");
  const [noun, least] = query.size ? ["result", 1] : ["datapoint", 0];
  const given = /^-?\d+$/.test(digits) ? Number(digits) : NaN;
  const index = given < 0 ? given + total : given - least;
  if (index >= 0 && index < total) return index;
  say("message", `There is no ${noun} ${text}.`, total && `They run from ${least} to ${number(total - 1 + least)}.`);
  return null;
}

function showProgress(found, running) {
  const done = found.scanned === dataset.length;
  const matches = `${number(found.found)} of ${counted(dataset.length, "datapoint")}`;
  const share = `${Math.floor((100 * found.scanned) / dataset.length)}%`;
  byId("found").textContent = done ? matches : `${number(found.found)} found in the first ${share}${running ? "…" : ". Stopped."}`;
  byId("progress").value = found.scanned / dataset.length || 0;
  byId("progress").hidden = byId("stop").hidden = done;
  byId("stop").textContent = running ? "Stop" : "Continue";
  main.ariaBusy = running && !done;
  const beyond = found.found ? "There are fewer results than this page would need." : "No datapoint matches.";
  say("nothing", done && !found.rows.length && beyond);
  say(
    "message",
    found.unreadable && `The results may be incomplete, as ${counted(found.unreadable, "datapoint")} could not be read. ${found.reason}`,
    found.listed < found.found && `Only the first ${number(found.listed)} results fit in memory. Add a filter to reach the others.`,
  );
}

// The server scans only while we ask, so to stop asking is to cancel.
async function scan(found = { found: 0, scanned: 0, rows: [] }) {
  const { signal } = (scanning = new AbortController());
  byId("stop").onclick = () => {
    if (signal.aborted) return scan(found);
    scanning.abort();
    showProgress(found, false);
  };
  showProgress(found, true);
  try {
    do {
      const next = await get("matches", { query, first, count: PAGE }, signal);
      if (signal.aborted) return;
      total = (found = next).listed;
      showRows(found.rows);
      showProgress(found, true);
    } while (found.scanned < dataset.length);
  } catch (error) {
    if (signal.aborted) return;
    scanning.abort();
    showProgress(found, false);
    if (!found.scanned) byId("found").textContent = "";
    byId("progress").hidden = true;
    byId("stop").hidden = error.status === 400;
    say("message", !error.lost && error.message);
  }
}

function show() {
  const place = read();
  query = place.query;
  leaving.abort();
  scanning.abort();
  leaving = new AbortController();
  loaders = dataset.keys.map((column) => loader(column, leaving.signal));
  byId("detail").close();
  say("message");
  say("nothing", !dataset.length && "This dataset has no datapoints.");

  const hadFocus = byId("chips").contains(document.activeElement);
  byId("chips").replaceChildren(...chips(query, dataset.keys));
  if (hadFocus) main.focus();
  byId("search").value = query.get("search") ?? "";
  byId("results").hidden = !query.size;
  highlight(query.get("search"));
  for (const th of byId("keys").children) th.mark?.(query);

  total = query.size ? 0 : dataset.length;
  if (query.size) first = /^\d{1,15}$/.test(place.at) ? Number(place.at) : 0;
  else first = (total && place.at && parse(place.at)) || 0;
  if (byId("rows").children.length) holdWidths(true);
  showRows([]);
  main.scrollTop = 0;
  main.ariaBusy = false;
  if (query.size) scan();
  else showRows(Array.from({ length: Math.min(PAGE, total - first) }, (_, at) => first + at));
}

// A browser takes what lies under the sticky heading or the row numbers to be in view.
function reveal(element) {
  const [box, view] = [(element.closest(".strip") ?? element).getBoundingClientRect(), main.getBoundingClientRect()];
  const corner = byId("keys").firstElementChild.getBoundingClientRect();
  const top = element.closest("thead") ? -Infinity : Math.max(corner.bottom, view.top) + 8;
  const left = element.closest(".index") ? -Infinity : corner.right + 8;
  const shift = (low, high, start, end) => Math.min(low - start, Math.max(high - end, 0));
  main.scrollBy(
    shift(box.left, box.right, left, view.left + main.clientWidth - 8),
    shift(box.top, box.bottom, top, view.top + main.clientHeight - 8),
  );
}

function listenToKeys() {
  main.addEventListener("focusin", ({ target }) => target !== main && target.matches(":focus-visible") && reveal(target));
  addEventListener("keydown", (event) => {
    const busy = event.defaultPrevented || document.querySelector("dialog[open]") || event.target.matches("input, audio, video");
    if (busy || event.altKey || event.ctrlKey || event.metaKey) return;
    const key = event.key.toLowerCase();
    const [button, input] = [{ p: "previous", n: "next", home: "first", end: "last" }[key], { g: "index", "/": "search" }[key]];
    const [x, y] = { arrowleft: [-1, 0], arrowright: [1, 0], arrowup: [0, -1], arrowdown: [0, 1] }[key] ?? [];
    if (button) byId(button).click();
    else if (input) byId(input).focus();
    else if (x || y) main.scrollBy(120 * x, 60 * y);
    else return;
    event.preventDefault();
  });
}

function listen() {
  const pages = {
    first: () => 0,
    previous: () => Math.max(first - PAGE, 0),
    next: () => first + PAGE,
    last: () => total - 1 - ((total - 1) % PAGE),
  };
  for (const id in pages) byId(id).onclick = () => byId(id).ariaDisabled === "true" || go(query, pages[id]());
  for (const id of ["index", "search"]) byId(id).onfocus = () => byId(id).select();
  byId("jump").onsubmit = (event) => {
    event.preventDefault();
    const index = parse(byId("index").value);
    if (index === null) return;
    main.focus();
    go(query, index);
  };

  let typing;
  function search() {
    clearTimeout(typing);
    const words = byId("search").value;
    if (words === (query.get("search") ?? "")) return;
    // One search is one step back, however many pauses its typing had.
    change((next) => (words ? next.set("search", words) : next.delete("search")), Boolean(words) && query.has("search"));
  }
  byId("search").oninput = (event) => {
    clearTimeout(typing);
    if (!event.isComposing) typing = setTimeout(search, TYPING_PAUSE);
  };
  byId("search").addEventListener("compositionend", byId("search").oninput);
  byId("search").onchange = search;
  byId("find").onsubmit = (event) => {
    event.preventDefault();
    search();
    main.focus();
  };

  for (const dialog of document.querySelectorAll("dialog")) {
    dialog.querySelector(".close").onclick = () => dialog.close();
    dialog.addEventListener("mousedown", (event) => {
      if (event.target !== dialog) return;
      event.preventDefault();
      dialog.close();
    });
  }
  addEventListener("hashchange", show);
  addEventListener("resize", () => holdWidths(false));
  listenToKeys();
}

try {
  dataset = await get("dataset");
  const { name, length, keys, shards, size, gaps } = dataset;
  document.title = `${name} – Granular`;
  byId("name").textContent = byId("name").title = name;
  const facts = [counted(length, "datapoint"), counted(keys.length, "key")];
  byId("facts").textContent = [...facts, ...(shards ? [counted(shards, "shard")] : []), size].join(" · ");
  byId("index").size = Math.max(number(length).length, 4);
  byId("keys").append(...keys.map((column) => heading(Object.assign(column, { length }))));
  say(
    "notice",
    dataset.unfinished,
    ...gaps.slice(0, 3).map((gap) => `${gapText(gap)} ${gap.at < length ? `before datapoint ${number(gap.at)}` : "at the end"}.`),
    gaps.length > 3 && `So are those of ${counted(gaps.length - 3, "more shard")}.`,
    gaps[0]?.at < length && "Later datapoints have lower numbers than in the whole dataset.",
  );
  listen();
  show();
  main.focus();
} catch (error) {
  say("message", !error.lost && error.message);
}
