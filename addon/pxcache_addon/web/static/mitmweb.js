// Runs in mitmweb's interface. It names the selected flow wherever a pxcache command says @focus, and shows the
// command's lines as lines: mitmweb prints every result as JSON, in a box that is five lines high.

(() => {
  const send = window.fetch;
  const results = new MutationObserver(changes => changes.flatMap(change => [...change.addedNodes]).forEach(layOut));

  window.fetch = (address, options) => {
    if (!/\/commands\/pxcache\.\w+(\?|$)/.test(address)) return send(address, options);
    const box = document.querySelector(".command-result");
    if (box) results.observe(box, { childList: true });
    const [, selected] = location.hash.match(/^#\/flows\/([0-9a-f-]{36})/) ?? [];
    const body = options.body.replaceAll('"@focus"', selected ? `"@${selected}"` : '"!~all"');
    return send(address, { ...options, body });
  };

  function layOut(entry) {
    const result = entry.lastChild;
    if (!/^\$ \s*pxcache\./.test(entry.textContent) || !/^["[]/.test(result.data)) return;
    result.data = [JSON.parse(result.data)].flat().join("\n");
    Object.assign(entry.style, { whiteSpace: "pre", fontFamily: "monospace", padding: "4px 8px 12px" });
    Object.assign(entry.parentElement.style, { height: "auto", maxHeight: "35vh" });
    entry.parentElement.scrollTop += entry.getBoundingClientRect().top - entry.parentElement.getBoundingClientRect().top;
  }
})();
