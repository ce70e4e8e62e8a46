// Asks the server for its state a few times a second, and shows it.
import {$, Refusal, ask, setText} from "./common.js";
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

// Make `parent` hold one element for each item, and return them. An element stays as long as its
// key does, so that a click on it is not lost.
function elementsFor(parent, template, items, keyOf) {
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

async function showPicture(card, camera) {
  if (camera.time === undefined || card.dataset.time === String(camera.time)) return;
  try {
    const answer = await promptly(`/cameras/${camera.number}/picture`);
    const picture = await createImageBitmap(await answer.blob()), canvas = $("canvas", card);
    [canvas.width, canvas.height] = [picture.width, picture.height];
    canvas.getContext("2d").drawImage(picture, 0, 0);
    picture.close();
    card.dataset.time = camera.time;
  } catch (error) {
    if (!(error instanceof Refusal)) throw error;  // A refusal means that the camera has just gone.
  }
}

function showRunning(card, camera) {
  const {number, crossings} = camera;
  const waiting = camera.problem ? "Trying to connect…" : "Waiting for the first result…";
  setText($(".name", card), camera.name);
  setText($(".waiting", card), camera.problem || camera.time === undefined ? waiting : "");
  setText($(".labels", card), camera.summary ?? "");
  setText($(".crossings", card), crossings
    ? `Crossed the line: ${crossings.left} left, ${crossings.right} right` : "");
  setText($(".problem", card), camera.problem ?? "");
  $(".stop", card).onclick = () => command("DELETE", `/cameras/${number}`);
  $(".save", card).onclick = async ({target}) => {
    if (!await command("PUT", `/cameras/${number}/clip`)) return;
    target.textContent = "Saving…";
    setTimeout(() => target.textContent = "Save a clip", SAVING_MS);
  };
  return showPicture(card, camera);
}

function showStopped(row, camera) {
  setText($(".name", row), camera.name);
  setText($(".problem", row), camera.problem ?? "Stopped.");
  $("button", row).onclick = () => command("PUT", `/cameras/${camera.number}`);
}

function showCameras(cameras) {
  const key = camera => `${camera.number} ${camera.name}`;
  const on = cameras.filter(camera => camera.running), off = cameras.filter(c => !c.running);
  elementsFor($("#stopped"), "#stopped-camera", off, key).forEach((e, n) => showStopped(e, off[n]));
  const cards = elementsFor($("#cameras"), "#running-camera", on, key);
  return Promise.all(cards.map((card, n) => showRunning(card, on[n])));
}

function showClips({clips, clip_problem}) {
  setText($("#clip-problem"), clip_problem ?? "");
  $("#no-clips").hidden = clips.length > 0;
  elementsFor($("#clips"), "#clip", clips, clip => clip.id).forEach((row, n) => {
    const {id, camera, wall_time, duration} = clips[n];
    const start = new Date(1000 * wall_time).toLocaleTimeString();
    $("a", row).href = `/clips/${id}`;
    setText($("a", row), `${start}, ${duration.toFixed(0)} s`);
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
      stage.name,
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
