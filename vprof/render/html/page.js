// Copy buttons, the menu, and what the other scripts share. Text only ever reaches the page as text nodes.

const COPIED_FOR_MS = 2000;

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const whole = (value) => value.toLocaleString("en");

const shortened = (text, letters) => (text.length > letters ? `${text.slice(0, letters - 1)}\u2026` : text);

const withDecimals = (value, digits) =>
  value.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits });

// Three significant digits, as `phrases.figure` rounds.
function figure(value) {
  const size = Math.abs(value);
  const digits = size >= 99.95 ? 0 : size >= 9.995 ? 1 : size >= 0.1 || size === 0 ? 2 : 3;
  return withDecimals(value, digits);
}

// The least of 1, 2 or 5 times a power of ten that is not below `value`.
function roundStep(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 5, 10].find((factor) => factor * power >= value);
}

// A canvas's context, cleared, at the screen's resolution and in the page's ink.
function freshContext(canvas) {
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = canvas.clientHeight * devicePixelRatio;
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  context.fillStyle = context.strokeStyle = getComputedStyle(canvas).color;
  context.font = "12px system-ui, sans-serif";
  context.textBaseline = "middle";
  return context;
}

function redrawWhenNeeded(canvas, draw) {
  new ResizeObserver(draw).observe(canvas);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
}

// Marks a column as the sorted one, and gives 1 for ascending or -1. Numbers begin descending; a second click reverses.
function nextSortSign(header, isNumber) {
  const descending = header.ariaSort ? header.ariaSort === "ascending" : isNumber;
  for (const other of header.parentNode.children) other.ariaSort = null;
  header.ariaSort = descending ? "descending" : "ascending";
  return descending ? -1 : 1;
}

function addCopyButton(box) {
  const [text, button] = [box.querySelector("pre"), element("button", {}, "Copy")];
  button.addEventListener("click", async () => {
    try {
      await navigator.clipboard.writeText(text.textContent);
      button.textContent = "Copied";
    } catch {
      // A page that is served without HTTPS may not use the clipboard.
      getSelection().selectAllChildren(text);
      button.textContent = "Selected";
    }
    setTimeout(() => (button.textContent = "Copy"), COPIED_FOR_MS);
  });
  box.append(button);
}

function markSectionInView() {
  const menu = document.querySelector("nav");
  const links = [...menu.children];
  const hasBegun = (link) => document.getElementById(link.hash.slice(1)).getBoundingClientRect().top < innerHeight / 3;
  const current = links.findLast(hasBegun) ?? links[0];
  if (current.hasAttribute("aria-current")) return;
  for (const link of links) link.removeAttribute("aria-current");
  current.setAttribute("aria-current", "true");
  menu.scrollLeft = current.offsetLeft - menu.clientWidth / 2;
}

// Below the term, or above it near the foot of the screen.
function placeMeaning({ target }) {
  const term = target.closest?.("dfn") ?? (target.matches?.("button") && target.querySelector("dfn"));
  if (!term) return;
  const place = term.getBoundingClientRect();
  const { width, height } = getComputedStyle(term, "::after");
  const [wide, high] = [parseFloat(width) || 320, parseFloat(height) || 80];
  term.style.setProperty("--x", `${clamp(place.left, 8, document.documentElement.clientWidth - wide - 8)}px`);
  term.style.setProperty("--y", `${place.bottom + high + 8 < innerHeight ? place.bottom + 4 : place.top - high - 4}px`);
}

document.querySelectorAll(".command").forEach(addCopyButton);
addEventListener("scroll", markSectionInView, { passive: true });
addEventListener("scroll", () => placeMeaning({ target: document.activeElement }), { passive: true });
addEventListener("pointerover", placeMeaning);
addEventListener("focusin", placeMeaning);
markSectionInView();
