// Lays out the cells that cells.py describes. A place is {key, row}, and {item} in a sequence.
import { className } from "./query.js";
import { address, byId, get, make, number, request, whenSeen } from "./shared.js";
import { strip } from "./strip.js";
import { zoomable } from "./zoom.js";

let searched = null;

export const failure = (error) => (error.lost ? { kind: "lost" } : { kind: "error", text: error.message });

// Mark these words in the texts that are laid out from now on.
export function highlight(words) {
  searched = words && new RegExp(`(${words.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&")})`, "iu");
}

// A strip is one stop for Tab, so the controls of its items are none.
const control = (element, place, full) => Object.assign(element, "item" in place && !full ? { tabIndex: -1 } : {});

// Whether a text is cut changes with its column's width.
const cuts = new ResizeObserver((entries) =>
  requestAnimationFrame(() => {
    for (const { target } of entries) {
      target.whenCut(target.scrollHeight > target.clientHeight + 1 || target.scrollWidth > target.clientWidth + 1);
      if (!target.isConnected) cuts.unobserve(target);
    }
  }),
);

export function render(cell, place, column, full = false) {
  if (cell.kind === "sequence") return strip(cell, place, (item, at) => render(item, at, column));
  if (cell.kind === "missing") return make("span", "missing", "missing");
  if (cell.kind === "lost") return make("span", "missing", "not loaded");
  if (["image", "audio", "video"].includes(cell.kind)) return player(cell, place, column, full);
  const label = cell.kind === "number" && className(column, cell.text);
  if (label && label !== cell.text) cell = { kind: "label", text: label, note: cell.text };
  const ending = !cell.more ? "" : cell.kind === "array" ? ", …" : "…";
  const text = cell.text && !cell.blank && pour(make("div", "content"), cell.text + ending);
  const lines = cell.text?.split("\n", 9) ?? [];
  if (text) text.style.setProperty("--length", Math.max(...lines.map((line) => line.length)));
  const note = make("div", "note", cell.note && make("span", "", cell.note));
  const box = make("div", `value ${cell.kind}`, cell.title && make("div", "title", cell.title));
  box.append(text || (cell.blank ? make("span", "missing", cell.blank) : ""), note);
  if (full) {
    if (cell.more) note.append(make("span", "", "Too large to show whole. Download it for the rest."));
    return box;
  }
  const offer = control(make("button", "link", cell.kind === "large" ? "Load" : "Show all"), place);
  offer.onclick = () => enlarge(place, column);
  if (cell.more || cell.brief) note.append(offer);
  else if (text && cell.kind !== "error") {
    // The button joins the cell only while it is needed.
    text.whenCut = (cut) => (cut ? offer.isConnected || note.append(offer) : offer.remove());
    cuts.observe(text);
  }
  return box;
}

// Laying out a million characters at once would freeze the page, so add them as it scrolls.
function pour(box, text) {
  const [piece] = text.match(/^[^]{0,20000}/u);
  box.append(make("span", "", ...visible(piece)));
  if (piece.length < text.length) {
    const end = whenSeen(make("div", "note", "…"), () => {
      end.remove();
      pour(box, text.slice(piece.length));
    });
    box.append(end);
  }
  return box;
}

// Control characters would otherwise show as nothing, or turn the text around.
function visible(text) {
  const code = (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return text
    .split(/((?:[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\ufeff]|\r(?!\n))+)/)
    .flatMap((part, at) => (at % 2 ? make("span", "control", part.replace(/[^]/g, code)) : marked(part)));
}

const marked = (text) => (searched ? text.split(searched).map((part, at) => (at % 2 ? make("mark", "", part) : part)) : text);

function link(anchor, place, name) {
  anchor.href = address("file", place);
  anchor.download = [name, place.row, place.item].filter((part) => part !== undefined).join("-");
  return anchor;
}

async function enlarge(place, column) {
  const { name } = column;
  const body = make("div", "", make("span", "note", "Loading…"));
  const item = "item" in place ? `, item ${number(place.item)}` : "";
  byId("detail-title").textContent = `${name}: datapoint ${number(place.row)}${item}`;
  link(byId("download"), place, name);
  byId("detail-body").replaceChildren(body);
  byId("detail").showModal();
  body.replaceChildren(render(await get("value", place).catch(failure), place, column, true));
}

function player(cell, place, column, full) {
  const { name } = column;
  const download = () => control(link(make("a", "", "Download"), place, name), place, full);
  const facts = make("span", "", cell.note);
  const note = make("div", "note", facts);
  const box = make("div", `value ${cell.kind}`, note);
  const fail = (message) => {
    const text = make("div", "content", message);
    box.replaceWith(make("div", "value error", text, make("div", "note", download())));
  };

  function show(kind, path, onerror) {
    const element = make(kind === "image" ? "img" : kind, "waiting");
    let frame = element;
    element.onload = element.onloadedmetadata = () => {
      // A player that lacks a video's codec may still take its sound.
      if (kind === "video" && !element.videoWidth) return element.onerror();
      const width = element.naturalWidth || element.videoWidth;
      const height = element.naturalHeight || element.videoHeight;
      element.className = height < 96 ? "tiny" : "";
      if (width) facts.textContent = `${width} × ${height}, ${cell.note}`;
    };
    element.onerror = () => {
      element.onerror = null;
      frame.remove();
      onerror();
    };
    if (kind !== "image") Object.assign(element, { controls: true, preload: "metadata" });
    else element.alt = `${name} of datapoint ${place.row}`;
    if (kind === "image" && full) frame = zoomable(element);
    else if (kind === "image") {
      frame = make("button", "frame", element);
      frame.onclick = () => enlarge(place, column);
    }
    box.prepend(whenSeen(control(frame, place, full), () => (element.src = address(path, place))));
  }

  // Only the browser knows what it can show, so the stored bytes come first.
  // A mask is always converted, since its small numbers would all look black.
  if (cell.convert) convert("A colour for each number.");
  else show(cell.kind, "file", () => convert("Converted."));

  function convert(what) {
    const still = cell.kind === "video";
    const remark = still ? "First frame only: this browser cannot play it." : what;
    note.append(make("span", "remark", remark), download());
    show(still ? "image" : cell.kind, "converted", () =>
      request(address("converted", place)).then(
        (response) => response.body.cancel().then(() => fail("This browser cannot show it.")),
        (error) => fail(`Cannot show it. ${error.message}`),
      ),
    );
  }
  return box;
}
