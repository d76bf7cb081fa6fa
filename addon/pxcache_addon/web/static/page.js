// Keeps the page live. The proxy renders all of it; this fetches it again, and changes only the nodes that differ.

import { tellTime } from "./clocks.js";
import { Idiomorph } from "./idiomorph.js";
import { bringIntoView, keepingFocus, keepingPlace, reveal, scrollPage, wasScrolledByReader } from "./place.js";

const POLL_MS = 1000;
const REST = 4; // after a slow answer, wait so many times as long
const READABLE_PX = 140; // of a card: its title, and the start of what it says
const PULSES = {
  live: "Live",
  paused: "Paused while text is selected",
  fault: "Not up to date",
  down: "The proxy is not answering",
};

let etag = "";
let latest = 0; // only the newest fetch may change the page
let navigating = 0;

// Fetch the page's address, and pass what changed to `show`.
async function load(show) {
  const mine = ++latest;
  try {
    const reply = await fetch(location.href, { headers: { "If-None-Match": etag } });
    const text = await reply.text();
    if (mine !== latest) return;
    const page = new DOMParser().parseFromString(text, "text/html");
    if (page.getElementById("main")) show(page, reply);
    pulse(reply.ok || reply.status === 304 ? "live" : "fault");
  } catch (error) {
    if (!(error instanceof TypeError)) throw error;
    pulse("down");
  }
}

function update(page, reply) {
  if (!getSelection().isCollapsed) return;
  if (reply.ok) return keepingPlace(() => keepingFocus(() => morph(page, reply)));
  etag = "";
  keepingPlace(() => byId("notices").replaceWith(page.getElementById("notices"))); // the last figures stay
}

// Show the page of a new address. `result` names the part that the reader has asked for.
async function navigate(result) {
  etag = "";
  navigating++;
  await load((page, reply) => {
    const focused = document.activeElement;
    document.documentElement.style.minHeight = "";
    morph(page, reply);
    if (history.state) comeBackTo(history.state);
    else arrive(byId(location.hash.slice(1)) ?? (focused.isConnected ? null : byId("content")), byId(result));
    scrollPage(scrollY); // where the page has landed is not the reader's scrolling
    remember();
  });
  navigating--;
}

function arrive(target, result) {
  target?.focus({ preventScroll: true });
  if (target && !isWellInView(target)) target.scrollIntoView();
  else if (result) bringIntoView(result);
}

// Note how the reader has arranged this page, for when they come back to it.
function remember() {
  const open = sections().filter(section => section.open).map(section => section.id);
  const state = { top: scrollY, focused: document.activeElement.id, open };
  // A needless write could overtake a step back or forward that is just under way.
  if (JSON.stringify(state) !== JSON.stringify(history.state)) history.replaceState(state, "");
}

function comeBackTo({ top, focused, open = [] }) {
  for (const section of sections()) section.open = open.includes(section.id);
  byId(focused)?.focus({ preventScroll: true });
  scrollPage(top);
}

function sections() {
  return [...document.querySelectorAll("details:not(.menu)")];
}

function morph(page, reply) {
  etag = reply.headers.get("etag") ?? "";
  tellTime(page);
  Idiomorph.morph(document.body, [...page.body.childNodes], {
    morphStyle: "innerHTML",
    callbacks: {
      beforeNodeMorphed: node => !node.matches?.("#pulse, .menu[open] > form"),
      beforeAttributeUpdated: name => name !== "open",
    },
  });
  reveal();
}

function go(address, result) {
  if (!navigating) remember();
  history.pushState(null, "", address);
  navigate(result);
}

// Stop following the newest in a card that the reader has begun to use, so that it does not change under them.
function pin(card) {
  if (!card?.dataset.pin || navigating) return;
  history.replaceState(history.state, "", card.dataset.pin);
  for (const other of card.id === "request" ? document.querySelectorAll("[data-pin]") : [card]) delete other.dataset.pin;
  latest++;
  etag = "";
}

function pinAround(element) {
  if (!element.closest("#follow")) pin(element.closest("[data-pin]"));
}

function isWellInView(element) {
  const { top } = element.getBoundingClientRect();
  return top >= 0 && top < innerHeight / 3;
}

function byId(id) {
  return document.getElementById(id);
}

function pulse(state) {
  const element = byId("pulse");
  if (element.className !== state) Object.assign(element, { className: state, textContent: PULSES[state] });
}

function closeMenus(except) {
  for (const menu of document.querySelectorAll(".menu[open]")) {
    if (menu === except) continue;
    if (menu.contains(document.activeElement)) menu.querySelector("summary").focus();
    menu.open = false;
  }
}

function filterAddress(form) {
  const query = new URLSearchParams();
  for (const { name, type, value } of form.querySelectorAll("input")) {
    if (value && !query.has(name)) query.set(name, type === "datetime-local" ? new Date(value).toISOString() : value);
  }
  if (byId("until").value && !byId("since").value) query.delete("since"); // an end alone replaces a range that ends now
  return `${form.action}?${query}`;
}

async function switchProfile(form) {
  const body = new URLSearchParams(new FormData(form));
  const reply = await fetch(form.action, { method: "POST", body }).catch(() => null);
  byId("switch-fault").textContent = reply?.ok ? "" : ((await reply?.text()) ?? PULSES.down);
  if (!reply?.ok) return;
  closeMenus();
  load(update);
}

document.addEventListener("click", event => {
  closeMenus(event.target.closest(".menu"));
  const link = event.target.closest("a[href]:not([target])");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  const address = link.getAttribute("href");
  if (address.startsWith("#")) byId(address.slice(1))?.focus();
  else go(address, link.closest("[data-result]")?.dataset.result);
});

document.addEventListener("keydown", event => {
  if (event.key === "Escape") closeMenus();
});

document.addEventListener("submit", event => {
  event.preventDefault();
  if (event.target.method === "post") return switchProfile(event.target);
  closeMenus();
  go(filterAddress(event.target));
});

for (const type of ["focusin", "pointerdown", "wheel", "toggle"]) {
  document.addEventListener(type, event => pinAround(event.target), { capture: true, passive: true });
}

for (const type of ["toggle", "scrollend"]) {
  document.addEventListener(type, () => navigating || remember(), true);
}

document.addEventListener("scroll", ({ target }) => {
  if (!wasScrolledByReader(target.documentElement ?? target)) return;
  if (target !== document) return pinAround(target);
  for (const card of document.querySelectorAll("[data-pin]")) {
    if (scrollY > 0 && card.getBoundingClientRect().top < innerHeight - READABLE_PX) pin(card);
  }
}, true);

addEventListener("popstate", () => navigate());

pulse("live");
tellTime(document);
reveal();
if (history.state) comeBackTo(history.state);
setInterval(() => tellTime(document), POLL_MS);
for (let took = 0; ; ) {
  await new Promise(resolve => setTimeout(resolve, Math.max(POLL_MS, Math.min(REST * took, 10 * POLL_MS))));
  const began = performance.now();
  if (!getSelection().isCollapsed) pulse("paused"); // a change could drop the selection
  else if (!document.hidden && !navigating) await load(update);
  took = performance.now() - began;
}
