// A sequence as a strip. A gap of about the right width stands for each run of items that is not
// loaded, so the strip scrolls over its whole length at once, in both directions.
import { counted, get, make } from "./shared.js";

const CHUNK = 48;
const AHEAD = 200; // Pixels beyond each edge that are loaded too.
const MAX_WIDTH = 4e6; // Browsers lay out nothing much wider.

export function strip(cell, place, render) {
  const { length } = cell;
  const note = make("div", "note", make("span", "", counted(length, "item")));
  if (!length) return make("div", "value sequence", note);
  const list = Object.assign(make("ol", "strip"), { tabIndex: -1 });
  const pitch = Math.min(cell.items[0].kind === "image" ? 68 : 40, MAX_WIDTH / length);
  const entries = new Map();
  let work = Promise.resolve();
  let filling = false;
  let current = 0;

  function gap(start, stop) {
    if (start >= stop) return [];
    const element = Object.assign(make("li", "gap"), { start, stop });
    element.style.width = `${Math.max((stop - start) * pitch, 8)}px`;
    return [element];
  }

  function entry(found, item) {
    const element = make("li", "", render(found, { ...place, item }));
    element.dataset.item = item;
    element.tabIndex = item === current ? 0 : -1;
    entries.set(item, element);
    return element;
  }

  const gaps = () => [...list.querySelectorAll(":scope > .gap")];
  const offset = (element) => element.getBoundingClientRect().left - list.getBoundingClientRect().left;
  const isShown = (element, margin = 0) =>
    offset(element) < list.clientWidth + margin && offset(element) + element.offsetWidth > -margin;

  async function load(hole, from) {
    const items = Math.min(CHUNK, hole.stop - from);
    const [found] = await get("cells", { key: place.key, rows: place.row, item: from, items });
    const added = (found.items ?? [found]).map((each, at) => entry(each, from + at));
    const anchor = [...list.children].find((each) => each.dataset.item && isShown(each));
    const before = anchor && offset(anchor);
    hole.replaceWith(...gap(hole.start, from), ...added, ...gap(from + added.length, hole.stop));
    // What is on screen stays where it is.
    if (anchor && Math.abs(offset(anchor) - before) >= 1) list.scrollLeft += offset(anchor) - before;
  }

  // One job at a time, since each changes the gaps. After a failure, the next move tries again.
  const queue = (job) => (work = work.then(job).catch(() => {}));

  function fill() {
    if (filling) return;
    filling = true;
    queue(async () => {
      filling = false;
      const hole = list.isConnected && gaps().find((each) => isShown(each, AHEAD));
      if (!hole) return;
      const endsInView = hole.nextSibling && offset(hole) + hole.offsetWidth < list.clientWidth + AHEAD;
      const atEdge = hole.start + Math.floor((-AHEAD - offset(hole)) / pitch);
      const atEnd = list.scrollLeft + list.clientWidth >= list.scrollWidth - 1 && !hole.nextSibling;
      const from = endsInView || atEnd ? hole.stop - CHUNK : Math.min(atEdge, hole.stop - 1);
      await load(hole, Math.max(from, hole.start));
      if (atEnd) list.scrollLeft = list.scrollWidth;
      fill();
    });
  }

  function select(item) {
    entries.get(current)?.setAttribute("tabindex", -1);
    current = item;
    entries.get(item)?.setAttribute("tabindex", 0);
  }

  // `where` gives the item once earlier moves are done.
  const moveTo = (where, inline) =>
    queue(async () => {
      const item = Math.max(0, Math.min(where(), length - 1));
      if (!entries.has(item)) await load(gaps().find((each) => each.start <= item && item < each.stop), item);
      entries.get(item).focus({ preventScroll: true });
      const [left, width] = [offset(entries.get(item)), entries.get(item).offsetWidth];
      if (inline === "start" || left < 0) list.scrollLeft += left;
      else list.scrollLeft += Math.min(left, Math.max(left + width - list.clientWidth, 0));
    });

  const jump = Object.assign(make("input"), { type: "number", min: 0, max: length - 1, placeholder: "0", tabIndex: -1 });
  jump.onkeydown = (event) => {
    if (event.key === "Escape") moveTo(() => current);
    if (event.key === "Enter" && jump.value && jump.reportValidity()) moveTo(() => Number(jump.value), "start");
  };
  if (length > CHUNK) note.append(make("label", "", "go to ", jump));

  list.onscroll = fill;
  // At an end of the strip, Firefox would hand the wheel on to the table.
  list.onwheel = (event) => {
    if (Math.abs(event.deltaX) <= Math.abs(event.deltaY) || list.scrollWidth <= list.clientWidth) return;
    event.preventDefault();
    list.scrollLeft += event.deltaX;
  };
  list.addEventListener("focusin", (event) => {
    const item = event.target.closest("[data-item]")?.dataset.item;
    if (item) select(Number(item));
  });
  list.onkeydown = (event) => {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    const step = { ArrowLeft: -1, ArrowRight: 1, Home: -length, End: length }[event.key];
    const control = event.target.matches("li") && event.target.querySelector("audio, video, button, a");
    if (step) moveTo(() => current + step);
    else if (/^\d$/.test(event.key) && jump.isConnected) {
      jump.focus();
      jump.value = "";
      return;
    } else if (!control || !["Enter", " "].includes(event.key)) return;
    else if (control.play) control.paused ? control.play().catch(() => {}) : control.pause();
    else control.click();
    event.preventDefault();
  };
  // Pictures that are still to load take the width of the last one, so that little shifts.
  const remember = (target) => target.offsetWidth && list.style.setProperty("--frame", `${target.offsetWidth}px`);
  list.addEventListener("load", ({ target }) => requestAnimationFrame(() => remember(target)), true);

  list.append(...cell.items.map(entry), ...gap(cell.items.length, length));
  new ResizeObserver(fill).observe(list);
  return make("div", "value sequence", list, note);
}
