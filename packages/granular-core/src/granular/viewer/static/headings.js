// A key's heading, with its counts, and the form that filters by it.
import { TESTS, change, className, clearFilters, read, setSort, sortOf } from "./query.js";
import { byId, counted, get, make, number, rove, whenSeen } from "./shared.js";

const SHOWN_CLASSES = 3;
// Two at a time, so that the cells do not wait for a connection, nor all headings for a slow one.
const waiting = [];
let counting = 0;

async function queue(job) {
  waiting.push(job);
  if (counting === 2) return;
  counting++;
  while (waiting.length) await waiting.shift()();
  counting--;
}

function summaryOf(column) {
  column.summary ??= get("summary", { key: column.key }).catch((error) => {
    column.summary = null;
    throw error;
  });
  return column.summary;
}

function button(className, label, onclick, ...children) {
  const element = Object.assign(make("button", className, ...children), { onclick, type: "button" });
  element.setAttribute("aria-label", (element.title = label));
  return element;
}

const isSet = (query, column, filter) =>
  Object.entries(filter).every(([test, value]) => query.has(`${test}.${column.name}`, value));

// A click keeps only these datapoints, and another click undoes that.
function filterButton(column, filter, className, label, ...children) {
  const toggle = (query) => {
    const wasSet = isSet(query, column, filter);
    clearFilters(query, column.name);
    if (!wasSet) for (const test in filter) query.set(`${test}.${column.name}`, filter[test]);
  };
  const element = button(className, label, () => change(toggle), ...children);
  element.mark = (query) => element.setAttribute("aria-pressed", isSet(query, column, filter));
  return element;
}

const label = (column, value) => className(column, value).trim() || (value ? "(blank)" : "(empty)");
const span = (low, high) => (low === high ? low : `${low} to ${high}`);

function classes(column, found) {
  const all = found.classes.length <= SHOWN_CLASSES + 1;
  const rows = found.classes.slice(0, SHOWN_CLASSES + all).map(({ value, count }) => {
    const name = label(column, value);
    const parts = [make("span", "name", name), make("span", "", number(count))];
    const row = filterButton(column, { is: value }, "class", `${name}: ${counted(count, "datapoint")}`, ...parts);
    row.style.setProperty("--share", `${(100 * count) / found.classes[0].count}%`);
    return row;
  });
  const more = `${number(found.distinct - SHOWN_CLASSES)} more`;
  return [...rows, !all && button("link", more, () => openForm(column), more)];
}

function histogram(column, found) {
  const most = Math.max(...found.bins.map((bin) => bin.count));
  const unit = found.lengths ? ` ${found.unit}` : "";
  const bars = found.bins.map(({ count, filter }) => {
    if (!count) return make("span");
    const bar = make("i");
    bar.style.height = `${Math.max((100 * count) / most, 6)}%`;
    const [low, high] = Object.values(filter);
    const range = filter.below ? `${low} to under ${high}` : span(low, high);
    return filterButton(column, filter, "", `${range}${unit}: ${counted(count, "datapoint")}`, bar);
  });
  return [make("div", "bars", ...bars)];
}

function counts(column, found) {
  const link = (filter, text) => filterButton(column, filter, "link", text, text);
  const notes = [
    found.span && make("span", "", span(...found.span), found.lengths && ` ${found.unit}`),
    found.missing && link({ missing: "true" }, `${number(found.missing)} missing`),
    ...Object.entries(found.odd ?? {}).map(([is, count]) => link({ is }, `${number(count)} ${is}`)),
    found.counted < column.length && found.counted && make("span", "", `in a sample of ${number(found.counted)}`),
  ];
  const chart = found.classes ? classes(column, found) : found.bins ? histogram(column, found) : [];
  return make("div", "counts", ...chart, make("div", "note", ...notes));
}

async function sortBy(column) {
  const [by] = (await summaryOf(column)).orders;
  change((query) => {
    const now = sortOf(query, column);
    const order = now ? "descending" : "ascending";
    setSort(query, column, now?.order !== "descending" && { by: now?.by ?? by, order });
  });
}

export function heading(column) {
  const name = make("b", "", column.name);
  const sort = button("tool sort", `Sort by ${column.name}`, () => sortBy(column).catch(() => {}));
  const filter = button("tool", `Filter by ${column.name}`, () => openForm(column), "Filter");
  const th = make("th", "", make("div", "key", name, make("code", "", column.type)), make("div", "tools", filter, sort));
  th.scope = "col";
  th.mark = (query) => {
    const order = sortOf(query, column)?.order;
    th.setAttribute("aria-sort", order ?? "none");
    sort.textContent = `Sort ${{ ascending: "↑", descending: "↓" }[order] ?? ""}`.trim();
    for (const each of th.querySelectorAll("button")) each.mark?.(query);
  };
  const count = () =>
    summaryOf(column).then(
      (found) => {
        const box = counts(column, found);
        th.append(box);
        rove(box, "button");
        th.mark(read().query);
      },
      (error) => error.lost || th.append(make("div", "note", error.message)),
    );
  return whenSeen(th, () => queue(count));
}

function choice(name, text, options, value) {
  const select = make("select", "", ...Object.entries(options).map(([key, shown]) => new Option(shown, key)));
  return make("label", "field", make("span", "", text), Object.assign(select, { name, value }));
}

function checkboxes(column, found, chosen) {
  const known = new Map(found.classes.map(({ value, count }) => [value, number(count)]));
  const values = new Set([...known.keys(), ...column.classes.slice(0, 1000).map((_, at) => `${at}`), ...chosen]);
  const rows = [...values].map((value) => {
    const box = Object.assign(make("input"), { type: "checkbox", name: "class", value, checked: chosen.includes(value) });
    return make("label", "", box, make("span", "name", label(column, value)), make("span", "note", known.get(value)));
  });
  return make("div", "classes", ...rows);
}

function form(column, found) {
  const { query } = read();
  const given = (test) => query.getAll(`${test}.${column.name}`);
  const fields = found.tests.flatMap((test) => {
    if (test === "missing") {
      return choice(test, "missing values", { "": "Show", true: "Show only those", false: "Hide" }, given(test)[0] ?? "");
    }
    const ticked = test === "is" && found.classes;
    if (ticked && found.distinct <= found.classes.length && !column.classes[1000] && found.counted === column.length) return [];
    if (test === "below" && !given(test).length) return [];
    return (ticked || !given(test).length ? [""] : given(test)).map((value) => {
      const input = Object.assign(make("input"), { name: test, value, autocomplete: "off" });
      if (test.endsWith("length")) input.placeholder = found.unit;
      else if (["min", "max"].includes(test) && found.tests.includes("has")) input.placeholder = "alphabetically";
      return make("label", "field", make("span", "", TESTS[test]), input);
    });
  });
  const sorts = { "": query.has("sort") && !sortOf(query, column) ? "Unchanged" : "Not sorted" };
  for (const by of found.orders) {
    const [least, most] = by === "value" ? ["Lowest", "Highest"] : ["Shortest", "Longest"];
    Object.assign(sorts, { [`${by} ascending`]: `${least} first`, [`${by} descending`]: `${most} first` });
  }
  const sort = Object.values(sortOf(query, column) ?? {}).join(" ");
  return [found.classes && checkboxes(column, found, given("is")), ...fields, choice("sort", "order", sorts, sort)];
}

function apply(column, data, query) {
  clearFilters(query, column.name);
  for (const [name, value] of data) {
    const [by, order] = value.split(" ");
    if (name === "class") query.append(`is.${column.name}`, value);
    else if (name !== "sort" && value) query.append(`${name}.${column.name}`, value);
    else if (name === "sort" && (value || sortOf(query, column))) setSort(query, column, value && { by, order });
  }
}

async function openForm(column) {
  const body = make("div", "fields", make("span", "note", "Loading…"));
  const finish = (data) => {
    byId("filter").close();
    change((query) => apply(column, data, query));
  };
  byId("filter-title").textContent = `Filter by ${column.name}`;
  byId("filter-body").replaceChildren(body);
  byId("filter-form").onsubmit = (event) => {
    event.preventDefault();
    finish(new FormData(event.target));
  };
  byId("filter-clear").onclick = () => finish([["sort", ""]]);
  byId("filter").showModal();
  const parts = await summaryOf(column).then(
    (found) => form(column, found),
    (error) => [error.message],
  );
  body.replaceChildren(...parts.filter((part) => part));
  body.querySelector("input, select")?.focus();
}
