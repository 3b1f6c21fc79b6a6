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

export async function request(url, options) {
  const response = await fetch(url, options).catch(() => {
    throw new Error("The viewer does not answer. Start it again, and open its new address.");
  });
  if (!response.ok) throw new Error((await response.json()).error);
  return response;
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
