// JSON that stays as it was written. The browser's own parser rounds long numbers and moves numeric keys to the front.

const TOKEN = /"[^"\\]*(?:\\.[^"\\]*)*"|[[\]{}]|[^\s"[\]{},:]+/g;

export class Numeral {
  constructor(digits) {
    this.digits = digits;
  }
}

// An object becomes a Map, and a number a Numeral.
export function parse(text) {
  JSON.parse(text); // it throws unless the text is valid, which all that follows assumes
  const tokens = text.matchAll(TOKEN);
  const next = () => tokens.next().value[0];
  function read(token) {
    if (token === "[") {
      const items = [];
      for (let first = next(); first !== "]"; first = next()) items.push(read(first));
      return items;
    }
    if (token !== "{") return /^[-\d]/.test(token) ? new Numeral(token) : JSON.parse(token);
    const members = new Map();
    for (let key = next(); key !== "}"; key = next()) {
      if (members.has(read(key))) throw new Error(`The key ${key} appears twice in one object.`);
      members.set(read(key), read(next()));
    }
    return members;
  }
  return read(next());
}

// `words` spells true, false and null in another language.
export function stringify(value, words = {}) {
  const write = (item) => stringify(item, words);
  if (value instanceof Numeral) return value.digits;
  if (typeof value === "string") return JSON.stringify(value);
  if (value === null || typeof value !== "object") return words[value] ?? String(value);
  if (Array.isArray(value)) return `[${value.map(write).join(", ")}]`;
  const members = value instanceof Map ? [...value] : Object.entries(value);
  return `{${members.map(([key, item]) => `${write(key)}: ${write(item)}`).join(", ")}}`;
}
