// The query, which lives in the address: #search=cat&is.label=3&sort=score&at=20, or just #20.
import { make } from "./shared.js";

export const TESTS = {
  has: "contains",
  is: "is",
  not: "is not",
  min: "at least",
  max: "at most",
  below: "less than",
  minlength: "length at least",
  maxlength: "length at most",
};
const SORT = ["sort", "by", "order"];

// `at` is the position of the first row that is shown, as text.
export function read() {
  const text = location.hash.slice(1);
  if (!text.includes("=")) return { query: new URLSearchParams(), at: text };
  const query = new URLSearchParams(text);
  const at = query.get("at") ?? "";
  query.delete("at");
  return { query, at };
}

export function go(query, at = 0, replace = false) {
  const hash = query.size ? `#${query}${at ? `&at=${at}` : ""}` : `#${at}`;
  history[replace || hash === location.hash ? "replaceState" : "pushState"](null, "", hash);
  dispatchEvent(new Event("hashchange"));
}

export function change(edit, replace = false) {
  const { query } = read();
  edit(query);
  go(query, 0, replace);
}

export function clearFilters(query, key) {
  for (const test of [...Object.keys(TESTS), "missing"]) query.delete(`${test}.${key}`);
}

export function sortOf(query, column) {
  if (query.get("sort") !== column.name) return null;
  return { by: query.get("by") ?? "value", order: query.get("order") ?? "ascending" };
}

export function setSort(query, column, sort) {
  SORT.forEach((name) => query.delete(name));
  if (!sort) return;
  query.set("sort", column.name);
  if (sort.by !== "value") query.set("by", sort.by);
  if (sort.order !== "ascending") query.set("order", sort.order);
}

export const className = (column, value) => (/^\d+$/.test(value) && column?.classes[value]) || value;

// One button for each part of the query, which says it in words and removes it.
export function chips(query, columns) {
  function chip(text, ...names) {
    const button = make("button", "chip", make("span", "", text));
    button.setAttribute("aria-label", `Remove: ${text}`);
    button.title = `Remove: ${text}`;
    button.onclick = () => change((next) => names.forEach((name) => next.delete(name)));
    return button;
  }
  const found = [];
  for (const name of new Set(query.keys())) {
    if (name === "search" || SORT.includes(name)) continue;
    const [, test, key = ""] = name.match(/^([^.]*)(?:\.([^]*))?$/);
    const column = columns.find((each) => each.name === key);
    const shown = (value) => (/^(is|not)$/.test(test) && className(column, value)) || value || '""';
    const values = query.getAll(name).map(shown).join(test === "is" ? " or " : " and ");
    const present = /^(false|no|0)$/i.test(values);
    const words = test === "missing" ? `is ${present ? "not " : ""}missing` : `${TESTS[test] ?? test} ${values}`;
    found.push(chip(`${key} ${words}`, name));
  }
  if (query.has("sort")) {
    const of = query.get("by") === "length" ? "length of " : "";
    found.push(chip(`sorted by ${of}${query.get("sort")}, ${query.get("order") ?? "ascending"}`, ...SORT));
  }
  if (!query.size) return [];
  const clear = make("button", "link", "Clear all");
  clear.onclick = () => go(new URLSearchParams());
  return [...found, clear];
}
