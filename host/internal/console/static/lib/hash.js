/**
 * FNV-1a, as a page served over plain HTTP has no crypto.subtle.
 * @param {string} text
 */
export function hash(text) {
  let sum = 0x811c9dc5;
  for (let i = 0; i < text.length; i++) sum = Math.imul(sum ^ text.charCodeAt(i), 0x01000193);
  return `${text.length}:${sum >>> 0}`;
}
