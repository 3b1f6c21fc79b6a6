export const byId = (id) => document.getElementById(id);
export const number = (value) => value.toLocaleString("en-US");
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const address = (path, query) => `${path}?${new URLSearchParams(query)}`;

// Strings become text nodes. Nothing is ever parsed as markup, and the page's policy forbids it.
export function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children.filter((child) => child));
  return element;
}

// No answer can come from this viewer any more, which is said once for the whole page.
function lost(message) {
  Object.assign(byId("lost"), { textContent: message, hidden: false });
  return Object.assign(new Error(message), { lost: true });
}

export async function request(url, options) {
  const response = await fetch(url, options).catch((error) => {
    throw options?.signal?.aborted ? error : lost("The viewer does not answer. Start it again, and open its new address.");
  });
  // The secret in our address is new at each start.
  if (response.status === 403) {
    throw lost("This page is out of date: the viewer was started again, perhaps on another dataset. Open its new address.");
  }
  byId("lost").hidden = true;
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({ error: response.statusText }));
  throw Object.assign(new Error(error), { status: response.status });
}

export const get = async (path, query, signal) =>
  (await request(address(path, query), { signal })).json();

const waiting = new WeakMap();
const observer = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    const action = isIntersecting && waiting.get(target);
    if (!action) continue;
    observer.unobserve(target);
    waiting.delete(target);
    action();
  }
});

// Every read waits here, so that only what is on screen is read.
export function whenSeen(element, action) {
  waiting.set(element, action);
  observer.observe(element);
  return element;
}

// Make some controls one stop for Tab, with the arrow keys to move among them.
export function rove(box, selector) {
  const all = [...box.querySelectorAll(selector)];
  const select = (chosen) => all.forEach((each) => (each.tabIndex = each === chosen ? 0 : -1));
  select(all[0]);
  box.addEventListener("focusin", (event) => select(event.target));
  box.onkeydown = (event) => {
    const step = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1 }[event.key];
    if (!step || event.altKey || event.metaKey) return;
    all[all.indexOf(event.target) + step]?.focus();
    event.preventDefault();
  };
}
