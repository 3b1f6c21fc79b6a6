// Lays out the cells that cells.py describes. A place is {key, row}, and {item} in a sequence.
import { address, byId, counted, get, make, number, request, whenSeen } from "./shared.js";

const MORE_ITEMS = 48;

export const failure = (error) => ({ kind: "error", text: error.message });

export function render(cell, place, name, full = false) {
  if (cell.kind === "sequence") return strip(cell, place, name);
  if (cell.kind === "missing") return make("span", "missing", "missing");
  if (["image", "audio", "video"].includes(cell.kind)) return player(cell, place, name, full);
  const ending = !cell.more ? "" : cell.kind === "array" ? ", …" : "…";
  const text = cell.text && pour(make("div", "content"), cell.text + ending);
  const lines = cell.text?.split("\n", 9) ?? [];
  if (text) text.style.setProperty("--length", Math.max(...lines.map((line) => line.length)));
  const note = make("div", "note", cell.note && make("span", "", cell.note));
  const box = make("div", `value ${cell.kind}`, cell.title && make("div", "title", cell.title));
  box.append(text || (cell.kind === "text" ? make("span", "missing", "empty") : ""), note);
  const offer = () => {
    const button = make("button", "link", cell.kind === "large" ? "Load" : "Show all");
    button.onclick = () => enlarge(place, name);
    note.append(button);
  };
  if (full) {
    if (cell.more) note.append(make("span", "", "Too large to show whole. Download it for the rest."));
  } else if (cell.more || cell.brief) offer();
  else if (text) whenSeen(text, () => text.scrollHeight > text.clientHeight + 1 && offer());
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
    .map((part, at) => (at % 2 ? make("span", "control", part.replace(/[^]/g, code)) : part));
}

function link(anchor, place, name) {
  anchor.href = address("file", place);
  anchor.download = [name, place.row, place.item].filter((part) => part !== undefined).join("-");
  return anchor;
}

async function enlarge(place, name) {
  const body = make("div", "", make("span", "note", "Loading…"));
  const item = "item" in place ? `, item ${number(place.item)}` : "";
  byId("detail-title").textContent = `${name}: datapoint ${number(place.row)}${item}`;
  link(byId("download"), place, name);
  byId("detail-body").replaceChildren(body);
  byId("detail").showModal();
  body.replaceChildren(render(await get("value", place).catch(failure), place, name, true));
}

function player(cell, place, name, full) {
  const facts = make("span", "", cell.note);
  const note = make("div", "note", facts);
  const box = make("div", `value ${cell.kind}`, note);
  const fail = (message) => {
    const download = link(make("a", "", "Download"), place, name);
    const text = make("div", "content", message);
    box.replaceWith(make("div", "value error", text, make("div", "note", download)));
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
    if (kind === "image" && !full) {
      frame = make("button", "frame", element);
      frame.onclick = () => enlarge(place, name);
    }
    box.prepend(whenSeen(frame, () => (element.src = address(path, place))));
  }

  // Only the browser knows what it can show, so the stored bytes come first.
  // A mask is always converted, since its small numbers would all look black.
  if (cell.convert) convert("A colour for each number.");
  else show(cell.kind, "file", () => convert("Converted."));

  function convert(what) {
    const still = cell.kind === "video";
    const remark = still ? "First frame only: this browser cannot play it." : what;
    note.append(make("span", "remark", remark), link(make("a", "", "Download"), place, name));
    show(still ? "image" : cell.kind, "converted", () =>
      request(address("converted", place)).then(
        (response) => response.body.cancel().then(() => fail("This browser cannot show it.")),
        (error) => fail(`Cannot show it. ${error.message}`),
      ),
    );
  }
  return box;
}

function strip(cell, place, name) {
  const note = make("div", "note", make("span", "", counted(cell.length, "item")));
  let list = make("ol", "strip");
  const box = make("div", "value sequence", cell.length && list, note);

  function add(target, first, items) {
    items.forEach((item, at) => {
      const entry = make("li", "", render(item, { ...place, item: first + at }, name));
      entry.dataset.item = first + at;
      target.append(entry);
    });
    if (first + items.length < cell.length) extend(target, first + items.length);
  }

  function extend(target, item) {
    const end = whenSeen(make("li", "end", "…"), async () => {
      const [found] = await get("cells", { ...place, item, items: MORE_ITEMS }).catch((error) => [
        failure(error),
      ]);
      if (!found.items) return end.replaceChildren(render(found, place, name));
      add(target, item, found.items);
      end.remove();
    });
    target.append(end);
  }

  add(list, 0, cell.items);
  if (cell.length > MORE_ITEMS) {
    const input = Object.assign(make("input"), { type: "number", min: 0, max: cell.length - 1 });
    input.placeholder = "0";
    input.onchange = () => {
      if (!input.reportValidity()) return;
      list.replaceWith((list = make("ol", "strip")));
      extend(list, Number(input.value));
    };
    note.append(make("label", "", "from ", input));
  }
  return box;
}
