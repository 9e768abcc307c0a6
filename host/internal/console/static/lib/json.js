// JSON whose numbers keep their digits: someone who approves a call on account 9007199254740993 must see that one.

const { rawJSON, isRawJSON } = /** @type {{rawJSON?: (text: string) => object, isRawJSON?: (value: unknown) => boolean}} */ (JSON);

/**
 * @param {string} text
 * @returns {unknown}
 */
export function parse(text) {
  /** @type {(key: string, value: unknown, context?: {source?: string}) => unknown} */
  const revive = (key, value, { source = "" } = {}) =>
    rawJSON && typeof value === "number" && key !== "dollars" && source && String(value) !== source ? rawJSON(source) : value;
  return JSON.parse(text, revive);
}

/** @param {unknown} value */
export function pretty(value) {
  return JSON.stringify(value, null, 2) ?? "";
}

/**
 * Indents text that is a JSON object or array, and leaves any other as it is, as it does one too long to parse for every frame.
 * @param {string} text
 */
export function indented(text) {
  try {
    return text.length < 100_000 && /^\s*[[{]/.test(text) ? pretty(parse(text)) : text;
  } catch {
    return text;
  }
}

/**
 * Returns the fields of a JSON object, and none for any other value.
 * @param {unknown} value
 * @returns {[string, unknown][]}
 */
export function fields(value) {
  return value && typeof value === "object" && !Array.isArray(value) && !isRawJSON?.(value) ? Object.entries(value) : [];
}
