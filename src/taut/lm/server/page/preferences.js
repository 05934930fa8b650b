// Keep small values in the browser. A browser may refuse, and the page then only forgets them.

const PREFIX = `taut:1:${location.pathname}:`; // Servers behind one proxy share an origin, but not a key or a model.

function keptIn(storage) {
  return {
    get(name) {
      try {
        return JSON.parse(window[storage].getItem(PREFIX + name));
      } catch {
        return null;
      }
    },
    set(name, value) {
      try {
        if (value) window[storage].setItem(PREFIX + name, JSON.stringify(value));
        else window[storage].removeItem(PREFIX + name);
      } catch {
        // None of these values is worth an error.
      }
    },
  };
}

export const inBrowser = keptIn("localStorage");
export const inTab = keptIn("sessionStorage");
