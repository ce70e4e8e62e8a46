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
