// A picture in the dialog. It starts fitted, however small or large it is.
import { make } from "./shared.js";

const STEP = Math.SQRT2;

export function zoomable(image) {
  const stage = Object.assign(make("div", "stage", image), { tabIndex: 0 });
  const percent = make("output");
  const fitted = () => Math.min(stage.offsetWidth / image.naturalWidth, stage.offsetHeight / image.naturalHeight);
  let chosen = null; // The scale, or null while the picture is fitted.
  const scale = () => chosen ?? fitted();

  // The point under the pointer, or else the middle, stays where it is.
  function zoom(wanted, pointer) {
    if (!image.naturalWidth) return;
    const [box, old] = [stage.getBoundingClientRect(), image.getBoundingClientRect()];
    const x = pointer?.clientX ?? box.left + box.width / 2;
    const y = pointer?.clientY ?? box.top + box.height / 2;
    chosen = wanted && Math.max(Math.min(wanted, Math.max(32, 4 * fitted())), Math.min(1, fitted()));
    image.style.width = `${Math.max(Math.floor(image.naturalWidth * scale()), 1)}px`;
    image.style.height = `${Math.max(Math.floor(image.naturalHeight * scale()), 1)}px`;
    image.style.imageRendering = scale() > 2 ? "pixelated" : "";
    stage.classList.toggle("zoomed", scale() > fitted());
    percent.textContent = `${Number((100 * scale()).toPrecision(3))}%`;
    const now = image.getBoundingClientRect();
    stage.scrollLeft += now.left + ((x - old.left) / old.width) * now.width - x;
    stage.scrollTop += now.top + ((y - old.top) / old.height) * now.height - y;
  }

  const actions = [
    ["-", "−", "Zoom out", () => zoom(scale() / STEP)],
    ["+=", "+", "Zoom in", () => zoom(scale() * STEP)],
    ["0", "Fit", "Fit", () => zoom(null)],
    ["1", "1:1", "Actual size", () => zoom(1)],
  ];
  const buttons = actions.map(([keys, text, label, onclick]) =>
    Object.assign(make("button", "", text), { onclick, ariaLabel: label, title: `${label} (${keys[0]})` }),
  );
  const box = make("div", "zoom", stage, make("div", "controls", ...buttons, percent));
  box.onkeydown = (event) => {
    if (!event.ctrlKey && !event.metaKey) actions.find(([keys]) => keys.includes(event.key))?.[3]();
  };

  let dragged = 0;
  image.draggable = false;
  stage.onpointerdown = () => (dragged = 0);
  image.onpointermove = (event) => {
    if (event.pointerType !== "mouse" || event.buttons !== 1) return;
    dragged += Math.abs(event.movementX) + Math.abs(event.movementY);
    stage.scrollBy(-event.movementX, -event.movementY);
  };
  image.onclick = (event) => dragged < 5 && zoom(scale() > fitted() ? null : Math.max(1, 2 * fitted()), event);
  stage.onwheel = (event) => {
    if (!event.ctrlKey) return; // A pinch on a touchpad counts as this too.
    event.preventDefault();
    zoom(scale() * STEP ** (-event.deltaY / 100), event);
  };
  image.addEventListener("load", () => {
    zoom(null);
    stage.focus();
  });
  new ResizeObserver(() => requestAnimationFrame(() => chosen ?? zoom(null))).observe(stage);
  return box;
}
