// Runs in mitmweb's interface, and names its selected flow wherever a pxcache command says @focus.

(() => {
  const send = window.fetch;
  window.fetch = (address, options) => {
    if (!/\/commands\/pxcache\.\w+(\?|$)/.test(address)) return send(address, options);
    const [, selected] = location.hash.match(/^#\/flows\/([0-9a-f-]{36})/) ?? [];
    const body = options.body.replaceAll('"@focus"', selected ? `"@${selected}"` : '"!~all"');
    return send(address, { ...options, body });
  };
})();
