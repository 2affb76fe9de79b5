// Runs first in each forwarded page. A sandbox refuses storage, cookies and workers, at which many
// pages stop. These stand-ins last until the page is loaded again.
(() => {
  for (const name of ["localStorage", "sessionStorage"]) {
    const storage = Object.create({
      getItem: key => (Object.hasOwn(storage, key) ? storage[key] : null),
      setItem: (key, value) => void (storage[key] = String(value)),
      removeItem: key => void delete storage[key],
      clear: () => Object.keys(storage).forEach(key => delete storage[key]),
      key: index => Object.keys(storage)[index] ?? null,
      get length() {
        return Object.keys(storage).length;
      },
    });
    Object.defineProperty(window, name, { value: storage });
  }
  Object.defineProperty(document, "cookie", { get: () => "", set() {} });

  window.Worker = class extends Worker {
    constructor(url, options) {
      const { href, protocol } = new URL(url, document.baseURI);
      const source = JSON.stringify(href);
      const code = options?.type === "module" ? `import ${source}` : `importScripts(${source})`;
      const loader = new Blob([code], { type: "text/javascript" });
      super(protocol.startsWith("http") ? URL.createObjectURL(loader) : url, options);
    }
  };
})();
