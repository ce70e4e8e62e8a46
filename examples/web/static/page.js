// Asks the server for its state a few times a second, and shows it.
import {$, Refusal, ask, elementsFor, setText, videoLink} from "./common.js";
import "./timeline.js";
import "./upload.js";

const PATIENCE_MS = 4000, RATE_SECONDS = 5, NOTICE_MS = 6000, SAVING_MS = 9000;
const promptly = (path, method) => ask(path, {method, signal: AbortSignal.timeout(PATIENCE_MS)});
let recentStates = [], notice = {text: "", until: 0};

async function command(method, path) {
  try {
    await promptly(path, method);
    return true;
  } catch (error) {
    if (error instanceof Refusal) notice = {text: error.message, until: Date.now() + NOTICE_MS};
    return false;
  }
}

async function showPicture(card, camera) {
  if (camera.time === undefined || Number(card.dataset.time) === camera.time) return;
  try {
    const answer = await promptly(`/cameras/${camera.number}/picture?large=${card.classList.contains("large")}`);
    const picture = await createImageBitmap(await answer.blob()), canvas = $("canvas", card);
    [canvas.width, canvas.height] = [picture.width, picture.height];
    canvas.getContext("2d").drawImage(picture, 0, 0);
    picture.close();
    card.dataset.time = answer.headers.get("x-time");
  } catch (error) {
    if (!(error instanceof Refusal)) throw error;  // A refusal means that the camera has just gone.
  }
}

// A card keeps its place, and each button its own, so a double click hits nothing else.
function showCamera(card, camera) {
  const {number, crossings, running} = camera;
  let waiting = camera.problem ? "Trying to connect…" : "Waiting for the first result…";
  if (!running) waiting = "Stopped.";
  else if (!camera.problem && camera.time !== undefined) waiting = "";
  card.classList.toggle("stopped", !running);
  setText($(".name", card), camera.name);
  setText($(".waiting", card), waiting);
  setText($(".labels", card), camera.summary ?? "");
  setText($(".crossings", card), crossings
    ? `Crossed the line: ${Object.entries(crossings).map(([way, n]) => `${n} ${way}`).join(", ")}` : "");
  setText($(".problem", card), camera.problem ?? "");
  $(".start", card).disabled = running;
  $(".stop", card).disabled = $(".save", card).disabled = !running;
  $(".start", card).onclick = () => command("PUT", `/cameras/${number}`);
  $(".stop", card).onclick = () => command("DELETE", `/cameras/${number}`);
  $(".picture", card).onclick = () => {
    card.classList.toggle("large");
    card.scrollIntoView({block: "nearest"});
  };
  $(".save", card).onclick = async ({target}) => {
    const shown = card.dataset.time ? `?time=${card.dataset.time}` : "";
    if (!await command("PUT", `/cameras/${number}/clip${shown}`)) return;
    target.textContent = "Saving…";
    setTimeout(() => target.textContent = "Save a clip", SAVING_MS);
  };
  if (!running) delete card.dataset.time;
  return showPicture(card, camera);
}

function showCameras(cameras) {
  const cards = elementsFor($("#cameras"), "#camera", cameras, c => `${c.number} ${c.name}`);
  return Promise.all(cards.map((card, n) => showCamera(card, cameras[n])));
}

function showClips({clips, clip_problem}) {
  setText($("#clip-problem"), clip_problem ?? "");
  $("#no-clips").hidden = clips.length > 0;
  elementsFor($("#clips"), "#clip", clips, clip => `${clip.start} ${clip.camera}`).forEach((row, n) => {
    const {camera, start, end} = clips[n];
    $("a", row).href = videoLink("clips", clips[n]);
    setText($("a", row), `${new Date(1000 * start).toLocaleString()}, ${(end - start).toFixed(0)} s`);
    setText($(".name", row), camera);
  });
}

// The statistics count from the start of the run, so a rate is the difference of two states.
function showStages(state) {
  const isRecent = ({elapsed}) => elapsed < state.elapsed && elapsed > state.elapsed - RATE_SECONDS;
  recentStates = [...recentStates.filter(isRecent), state];
  $("#stages").replaceChildren();
  for (const stage of state.stages) {
    const rowIn = ({stages}) => stages.find(({name}) => name === stage.name);
    const earlier = recentStates.find(rowIn), seconds = state.elapsed - earlier.elapsed;
    const perSecond = field => (stage[field] - rowIn(earlier)[field]) / seconds;
    const row = $("#stages").insertRow();
    row.className = stage.name === state.bottleneck ? "bottleneck" : "";
    for (const text of [
      stage.name.replace(/#\d+$/, "") + (stage.source && !stage.name.includes(stage.source) ? ` [${stage.source}]` : ""),
      seconds ? perSecond("consumed").toFixed(1) : "",
      seconds ? `${Math.min(100, Math.max(0, Math.round(100 * perSecond("busy"))))}%` : "",
      stage.dropped,
      stage.consumed,
      stage.queue_depth,
      stage.latency_p99 === null ? "" : (1000 * stage.latency_p99).toFixed(0),
    ]) row.insertCell().textContent = text;
  }
}

async function refresh() {
  let trouble;
  try {
    const state = await (await promptly("/state")).json();
    $("#upload").dataset.limit = state.upload_limit;
    showStages(state);
    showClips(state);
    await showCameras(state.cameras);
    trouble = state.problem;
  } catch {
    trouble = "The server does not answer. What is shown is out of date.";
  }
  const text = trouble ?? (Date.now() < notice.until ? notice.text : "");
  setText($("#status"), text);
  $("#status").hidden = !text;
  document.body.classList.toggle("stale", Boolean(trouble));
  setTimeout(refresh, 200);
}
refresh();
