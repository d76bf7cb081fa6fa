// Tells the page's times in the reader's own zone, and counts down.

const CLOCKS = {
  at(at, now) {
    const [then, today] = [at, now].map(seconds => new Date(seconds * 1000));
    const year = then.getFullYear() === today.getFullYear() ? undefined : "numeric";
    const day = then.toDateString() === today.toDateString() ? {} : { year, month: "short", day: "numeric" };
    return then.toLocaleString([], { ...day, hour: "2-digit", minute: "2-digit", hourCycle: "h23" });
  },
  since(at, now) {
    const minutes = Math.floor((now - at) / 60);
    if (minutes < 60) return minutes < 1 ? "now" : `${minutes} min ago`;
    return minutes < 48 * 60 ? `${Math.floor(minutes / 60)} h ago` : `${Math.floor(minutes / 1440)} days ago`;
  },
  until(at, now) {
    const left = Math.ceil(at - now);
    const minutes = Math.floor(left / 60);
    if (left <= 0) return "expired";
    if (minutes >= 60) return `in ${Math.floor(minutes / 60)} h ${minutes % 60} min`;
    return `in ${minutes}:${String(left % 60).padStart(2, "0")}`;
  },
};

export function tellTime(page) {
  for (const [name, words] of Object.entries(CLOCKS)) {
    for (const time of page.querySelectorAll(`time[data-${name}]`)) {
      const text = words(Number(time.dataset[name]), Date.now() / 1000);
      if (time.textContent !== text) time.textContent = text;
    }
  }
  for (const field of page.querySelectorAll("input[data-time]:not([value])")) {
    const then = new Date(field.dataset.time * 1000);
    field.defaultValue = new Date(then - then.getTimezoneOffset() * 60_000).toISOString().slice(0, 16);
  }
}
