// Sends a video, and shows its results as they come.
import {$, Refusal, ask} from "./common.js";

function say(text, isProblem = false) {
  $("#upload-status").textContent = text;
  $("#upload-status").className = isProblem ? "problem" : "";
}

// Safari cannot iterate over a stream, so this uses its reader.
async function* jsonLines(body) {
  const reader = body.getReader(), decoder = new TextDecoder();
  let rest = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (rest + decoder.decode(part.value, {stream: true})).split("\n");
    rest = lines.pop();
    yield* lines.map(line => JSON.parse(line));
  }
}

async function send(file, signal) {
  // A browser hears no refusal while it is sending, so the page checks the size itself.
  const limit = Number($("#upload").dataset.limit);
  if (file.size > limit) throw new Refusal(`It is larger than the limit of ${limit / 1e6} MB.`);
  const answer = await ask("/upload", {method: "PUT", body: file, signal});
  let frames = 0;
  for await (const row of jsonLines(answer.body)) {
    if (row.error) throw new Refusal(row.error);
    if (row.done) return frames;
    $("#results").append(`${row.time.toFixed(1)} s: ${row.summary}\n`);
    $("#results").scrollTop = $("#results").scrollHeight;
    say(`Reading ${file.name}: ${++frames} frames so far…`);
  }
  throw new Error("The answer broke off.");
}

$("#upload").onchange = async ({target: input}) => {
  const [file] = input.files, controller = new AbortController();
  if (!file) return;
  $("#cancel").onclick = () => controller.abort();
  [input.disabled, $("#cancel").hidden, $("#results").textContent] = [true, false, ""];
  say(`Sending ${file.name}…`);
  try {
    say(`Done: ${file.name}, ${await send(file, controller.signal)} frames.`);
  } catch (error) {
    const cause = error instanceof Refusal ? error.message : "The connection to the server broke.";
    say(`${file.name}: ${controller.signal.aborted ? "Cancelled." : cause}`, true);
  }
  // Without an empty value, choosing the same file again would be no change.
  [input.disabled, $("#cancel").hidden, input.value] = [false, true, ""];
  $("#upload-status").scrollIntoView({block: "nearest"});
};
