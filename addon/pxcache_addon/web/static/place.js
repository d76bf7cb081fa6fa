// Keeps the reader's place while the page changes under them.

const root = document.documentElement;
const UNSTEADY = "details:not([open]) > :not(summary), #request[data-pin] *"; // hidden, or soon another request's
const placed = new WeakMap(); // where this script last put each scrolling box

// Run `change`, and then scroll the page and each box so that what the reader was looking at has not moved.
export function keepingPlace(change) {
  const boxes = [...document.querySelectorAll(".scroll"), root].filter(box => box.scrollTop > 0);
  const before = boxes.map(box => [box, box.scrollTop, landmarks(box)]);
  root.style.minHeight = `${scrollY + innerHeight}px`; // a page that got shorter would jump
  change();
  for (const [box, scrollTop, marks] of before) {
    if (box.scrollTop !== scrollTop) place(box, scrollTop); // moving a box in the document resets it
    const shifts = marks.filter(([mark]) => mark.isConnected).map(([mark, top]) => topIn(box, mark) - top);
    // The median passes over a row that moved on its own, as a conversation does when it goes on.
    const shift = shifts.sort((a, b) => a - b)[Math.floor((shifts.length - 1) / 2)];
    if (shift) place(box, scrollTop + shift);
  }
}

// Run `change`, and give the focus back if that took it: to the same element or link, or else to the part around it.
export function keepingFocus(change) {
  const owner = document.activeElement;
  const { id, href } = owner;
  const around = owner.parentElement.closest("[id][tabindex]");
  change();
  const isSame = one => one?.isConnected && (id ? one.id === id : one.href === href);
  if (owner === document.body || (document.activeElement === owner && isSame(owner))) return;
  const again = [owner, document.getElementById(id), ...document.links].find(isSame);
  (again ?? around)?.focus({ preventScroll: true });
}

// Scroll no further than is needed to show an element, or as much of it as fills half of the window.
export function bringIntoView(element) {
  const { top, height } = element.getBoundingClientRect();
  const hidden = top + Math.min(height, innerHeight / 2) - innerHeight;
  if (top < 0) element.scrollIntoView();
  else if (hidden > 0) scrollBy(0, hidden);
}

export function scrollPage(top) {
  place(root, top);
}

// Scroll each new box to the first break or difference in it.
export function reveal() {
  for (const box of document.querySelectorAll("[data-reveal]")) {
    const target = !placed.has(box) && box.querySelector(box.dataset.reveal);
    if (target) place(box, box.scrollTop + topIn(box, target) - box.clientHeight / 3);
  }
}

export function wasScrolledByReader(box) {
  return placed.get(box) !== box.scrollTop || box.scrollLeft > 0;
}

function place(box, scrollTop) {
  box.scrollTop = scrollTop;
  placed.set(box, box.scrollTop);
}

// Return what can be seen in a box and will be found again, each with its distance from the top.
function landmarks(box) {
  const own = [...box.querySelectorAll("[id]")].filter(mark => (mark.parentElement.closest(".scroll") ?? root) === box);
  const marks = own.filter(mark => mark.offsetParent && !mark.closest(UNSTEADY));
  const tops = marks.map(mark => [mark, topIn(box, mark)]);
  const seen = tops.filter(([, top]) => top >= 0 && top < box.clientHeight);
  const focused = seen.filter(([mark]) => box === root && mark === document.activeElement);
  return [focused, seen].find(found => found.length) ?? tops.filter(([, top]) => top < 0).slice(-1);
}

function topIn(box, element) {
  return element.getBoundingClientRect().top - (box === root ? 0 : box.getBoundingClientRect().top);
}
