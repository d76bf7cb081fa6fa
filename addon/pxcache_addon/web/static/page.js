// Keeps the page live. The proxy renders all of it; this swaps in the regions that changed, and tells the time.

const POLL_MS = 1000;
const PULSES = { live: "Live", paused: "Paused while text is selected", down: "The proxy is not answering" };

const rendered = new Map([...document.querySelectorAll("[data-region]")].map(region => [region.id, region.innerHTML]));
let revision = document.body.dataset.revision;
let latest = 0;

async function refresh({ navigated = false } = {}) {
  const mine = ++latest;
  if (navigated) revision = "";
  try {
    const reply = await fetch(location.href, { headers: { "If-None-Match": revision } });
    const text = await reply.text();
    if (mine !== latest) return;
    if (reply.ok) show(new DOMParser().parseFromString(text, "text/html"));
    pulse(reply.ok || reply.status === 304 ? "live" : "down");
  } catch {
    pulse("down");
  }
}

function show(page) {
  revision = page.body.dataset.revision;
  for (const fresh of page.querySelectorAll("[data-region]")) {
    if (rendered.get(fresh.id) === fresh.innerHTML) continue;
    rendered.set(fresh.id, fresh.innerHTML);
    swap(document.getElementById(fresh.id), fresh);
  }
  tellTime();
}

// What the reader has opened, scrolled or focused stays so, by id.
function swap(region, fresh) {
  const focused = region.contains(document.activeElement) && document.activeElement.id;
  const states = [...region.querySelectorAll("[id]")]
    .filter(({ open, scrollTop, scrollLeft }) => open || scrollTop || scrollLeft)
    .map(({ id, open, scrollTop, scrollLeft }) => [id, open ? { open } : { scrollTop, scrollLeft }]);
  region.replaceChildren(...fresh.childNodes);
  for (const [id, state] of states) Object.assign(document.getElementById(id) ?? {}, state);
  if (focused) document.getElementById(focused)?.focus({ preventScroll: true });
}

function pulse(state) {
  const element = document.getElementById("pulse");
  if (element.className !== state) Object.assign(element, { className: state, textContent: PULSES[state] });
}

const CLOCKS = {
  at: at => new Date(at * 1000).toLocaleTimeString([], { hourCycle: "h23" }),
  since(at, now) {
    const minutes = Math.floor((now - at) / 60);
    return minutes < 1 ? "now" : minutes < 60 ? `${minutes} min ago` : `${Math.floor(minutes / 60)} h ago`;
  },
  until(at, now) {
    const left = Math.ceil(at - now);
    const minutes = Math.floor(left / 60);
    if (left <= 0) return "expired";
    if (minutes >= 60) return `in ${Math.floor(minutes / 60)} h ${minutes % 60} min`;
    return `in ${minutes}:${String(left % 60).padStart(2, "0")}`;
  },
};

function tellTime() {
  for (const [name, words] of Object.entries(CLOCKS)) {
    for (const time of document.querySelectorAll(`time[data-${name}]`)) {
      const text = words(Number(time.dataset[name]), Date.now() / 1000);
      if (time.textContent !== text) time.textContent = text;
    }
  }
}

function closeSwitch() {
  const menu = document.getElementById("profiles");
  if (menu.contains(document.activeElement)) menu.querySelector("summary").focus();
  menu.open = false;
}

document.addEventListener("click", event => {
  if (!event.target.closest("#profiles")) closeSwitch();
  const link = event.target.closest("a[href]:not([target])");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  history.pushState(null, "", link.getAttribute("href"));
  refresh({ navigated: true });
});

document.addEventListener("keydown", event => {
  if (event.key === "Escape") closeSwitch();
});

document.addEventListener("submit", async event => {
  event.preventDefault();
  const body = new URLSearchParams(new FormData(event.target));
  const reply = await fetch(event.target.action, { method: "POST", body }).catch(() => null);
  const fault = reply?.ok ? "" : (await reply?.text()) ?? PULSES.down;
  document.getElementById("switch-fault").textContent = fault;
  if (fault) return;
  closeSwitch();
  refresh();
});

addEventListener("popstate", () => refresh({ navigated: true }));

pulse("live");
tellTime();
setInterval(tellTime, POLL_MS);
for (;;) {
  await new Promise(resolve => setTimeout(resolve, POLL_MS));
  if (!getSelection().isCollapsed) pulse("paused"); // a swap would drop the selection
  else if (!document.hidden) await refresh();
}
