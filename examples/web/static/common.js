// Everything that comes from the server is set as text, never as HTML.

export const $ = (selector, root = document) => root.querySelector(selector);

// Writing the same text again would undo the user's selection, and a screen reader would repeat it.
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

// Fetch, and turn a refusal into an error that has the server's own words.
export async function ask(path, options) {
  const answer = await fetch(path, options);
  if (answer.ok) return answer;
  const {detail} = await answer.json().catch(() => ({}));
  throw new Refusal(typeof detail === "string" ? detail : `The server refused (${answer.status}).`);
}

export class Refusal extends Error {}

// Make `parent` hold one element for each item, and return them. An element stays as long as its
// key does, so that a click on it is not lost.
export function elementsFor(parent, template, items, keyOf) {
  const keys = items.map(keyOf);
  for (const child of [...parent.children]) if (!keys.includes(child.dataset.key)) child.remove();
  return keys.map((key, n) => {
    let element = [...parent.children].find(child => child.dataset.key === key);
    if (!element) {
      element = $(template).content.firstElementChild.cloneNode(true);
      element.dataset.key = key;
      parent.insertBefore(element, parent.children[n] ?? null);
    }
    return element;
  });
}

export const videoLink = (kind, span) => `/video/${kind}?${new URLSearchParams(span)}`;
