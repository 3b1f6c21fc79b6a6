// The table and its pages. The address holds the first datapoint shown, as in /#120.
import { failure, render } from "./cells.js";
import { byId, counted, get, make, number, whenSeen } from "./shared.js";

const PAGE = 20;
let dataset;
let first = 0;
let measuring = Promise.resolve();
let leaving = new AbortController();

function say(message) {
  byId("message").textContent = message;
  byId("message").hidden = !message;
}

function histogram(found) {
  if (!found) return "";
  const most = Math.max(...found.bins.map((bin) => bin.count));
  const bars = found.bins.map(({ low, high, count }) => {
    const bar = make("i");
    bar.style.height = `${count && Math.max((100 * count) / most, 6)}%`;
    const slot = make("span", "", bar);
    slot.title = `${span(low, high)} ${found.unit}: ${counted(count, "datapoint")}`;
    return slot;
  });
  const measured = number(found.measured);
  const whole = found.measured < dataset.length ? `${measured} of ${number(dataset.length)}` : `all ${measured}`;
  return make(
    "div",
    "histogram",
    make("div", "bars", ...bars),
    make("div", "note", `${span(found.min, found.max)} ${found.unit}`),
    make("div", "note", found.sampled ? `sample of ${measured}` : whole),
  );
}

const span = (low, high) => (low === high ? number(low) : `${number(low)}–${number(high)}`);

function heading([name, type], key) {
  const th = make("th", "", make("div", "key", make("b", "", name), make("code", "", type)));
  th.scope = "col";
  const measure = () =>
    get("lengths", { key }).then(
      (found) => th.append(histogram(found)),
      (error) => th.append(make("div", "note", error.message)),
    );
  // One at a time, so that the cells do not wait for a connection.
  return whenSeen(th, () => (measuring = measuring.then(measure)));
}

// The cells of one key that come into view together are fetched together.
function loader(key, signal) {
  const name = dataset.spec[key][0];
  let seen = new Map();
  async function load() {
    const cells = seen;
    seen = new Map();
    const row = Math.min(...cells.keys());
    const rows = Math.max(...cells.keys()) - row + 1;
    const found = await get("cells", { key, row, rows }, signal).catch((error) =>
      Array(rows).fill(failure(error)),
    );
    if (signal.aborted) return;
    for (const [at, td] of cells) {
      td.append(render(found[at - row], { key, row: at }, name));
      td.className = "";
    }
  }
  return (row) => {
    const td = make("td", "pending");
    td.dataset.key = name;
    return whenSeen(td, () => seen.set(row, td).size === 1 && queueMicrotask(load));
  };
}

// As in Python, -1 is the last.
function parse(text) {
  const digits = text.replace(/[\s,_]/g, "");
  const index = /^-?\d+$/.test(digits) ? Number(digits) : NaN;
  if (index >= -dataset.length && index < dataset.length) return (index + dataset.length) % dataset.length;
  say(`There is no datapoint ${text}. They run from 0 to ${number(dataset.length - 1)}.`);
  return null;
}

function show() {
  say(dataset.unfinished ?? (dataset.length ? "" : "This dataset has no datapoints."));
  first = (dataset.length && location.hash && parse(location.hash.slice(1))) || 0;
  const count = Math.min(PAGE, dataset.length - first);
  leaving.abort();
  leaving = new AbortController();
  const columns = dataset.spec.map((_, key) => loader(key, leaving.signal));
  const rows = Array.from({ length: count }, (_, at) => {
    const anchor = Object.assign(make("a", "", number(first + at)), { href: `#${first + at}` });
    const index = Object.assign(make("th", "index", anchor), { scope: "row" });
    return make("tr", "", index, ...columns.map((column) => column(first + at)));
  });
  // A player that is merely removed keeps its connection.
  for (const player of byId("rows").querySelectorAll("audio, video")) {
    player.removeAttribute("src");
    player.load();
  }
  byId("detail").close();
  byId("rows").replaceChildren(...rows);
  document.querySelector("main").scrollTop = 0;
  byId("index").value = count ? number(first) : "";
  byId("index").disabled = !count;
  byId("shown").textContent = count ? `to ${number(first + count - 1)}` : "";
  byId("first").disabled = byId("previous").disabled = first === 0;
  byId("next").disabled = byId("last").disabled = first + PAGE >= dataset.length;
}

function go(index) {
  if (index === first) return show();
  history.pushState(null, "", `#${index}`);
  show();
}

function listen() {
  byId("first").onclick = () => go(0);
  byId("previous").onclick = () => go(Math.max(first - PAGE, 0));
  byId("next").onclick = () => go(first + PAGE);
  byId("last").onclick = () => go(dataset.length - 1 - ((dataset.length - 1) % PAGE));
  byId("index").onfocus = () => byId("index").select();
  byId("jump").onsubmit = (event) => {
    event.preventDefault();
    const index = parse(byId("index").value);
    if (index === null) return;
    go(index);
    document.querySelector("main").focus();
  };
  const dialog = byId("detail");
  byId("close").onclick = () => dialog.close();
  dialog.onclick = (event) => event.target === dialog && dialog.close();
  addEventListener("hashchange", show);
  addEventListener("keydown", (event) => {
    const busy = dialog.open || event.target.matches("input, audio, video, .strip");
    if (busy || event.altKey || event.ctrlKey || event.metaKey) return;
    const id = { ArrowLeft: "previous", ArrowRight: "next", Home: "first", End: "last" }[event.key];
    if (id) byId(id).click();
    else if (event.key.toLowerCase() === "g") byId("index").focus();
    else return;
    event.preventDefault();
  });
}

try {
  dataset = await get("dataset");
  const { name, length, spec, shards, size } = dataset;
  document.title = `${name} – Granular`;
  byId("name").textContent = byId("name").title = name;
  const facts = [counted(length, "datapoint"), counted(spec.length, "key")];
  byId("facts").textContent = [...facts, ...(shards ? [counted(shards, "shard")] : []), size].join(" · ");
  byId("index").size = Math.max(number(length).length, 4);
  byId("keys").append(...spec.map(heading));
  listen();
  show();
  document.querySelector("main").focus();
} catch (error) {
  say(error.message);
}
