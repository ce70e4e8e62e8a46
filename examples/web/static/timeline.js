// Shows what has been recorded of each camera, and plays or downloads a range of that.
import {$, Refusal, ask, elementsFor, setText, videoLink} from "./common.js";

const REFRESH_MS = 2000, USUAL_SECONDS = 30;
const clock = seconds => new Date(1000 * seconds).toLocaleString();

function place(element, start, end, [first, last]) {
  element.style.left = `${100 * (start - first) / (last - first)}%`;
  element.style.width = `${100 * (end - start) / (last - first)}%`;
}

async function play(url) {
  setText($("#player-problem"), "");
  try {
    await ask(url, {headers: {range: "bytes=0-0"}});  // A player would not show the server's words.
    Object.assign($("#player"), {src: url, hidden: false}).scrollIntoView({block: "nearest"});
  } catch (error) {
    setText($("#player-problem"), error instanceof Refusal ? error.message : "It cannot be loaded.");
  }
}

function showRow(row, camera, spans, extent) {
  const bar = $(".bar", row), sliders = [$(".from", row), $(".to", row)];
  setText($(".name", row), camera);
  $(".spans", row).replaceChildren(...spans.map(({start, end}) => {
    const span = document.createElement("span");
    span.title = `${clock(start)} to ${clock(end)}`;
    place(span, start, end, extent);
    return span;
  }));

  // Until the user chooses a range, it follows the newest recording.
  function choose(range) {
    row.chosen = range ?? row.chosen;
    const newest = spans.at(-1);
    const ends = row.chosen ?? [Math.max(newest.start, newest.end - USUAL_SECONDS), newest.end];
    sliders.forEach((slider, n) => Object.assign(slider, {min: extent[0], max: extent[1], value: ends[n]}));
    const [start, end] = [Math.min(...ends), Math.max(...ends)];
    const url = videoLink("recordings", {camera, start, end});
    place($(".chosen", row), start, end, extent);
    setText($(".range", row), `${clock(start)}, ${(end - start).toFixed(0)} s`);
    $(".play", row).onclick = () => play(url);
    $(".download", row).href = `${url}&download=true`;
  }

  function timeAt({clientX}) {
    const {left, width} = bar.getBoundingClientRect();
    return extent[0] + (extent[1] - extent[0]) * Math.min(1, Math.max(0, (clientX - left) / width));
  }

  for (const slider of sliders) slider.oninput = () => choose(sliders.map(s => s.valueAsNumber));
  bar.onpointerdown = event => {
    const start = timeAt(event);
    bar.setPointerCapture(event.pointerId);
    choose([start, Math.min(start + USUAL_SECONDS, extent[1])]);
  };
  bar.onpointermove = event => {
    if (bar.hasPointerCapture(event.pointerId)) choose([row.chosen[0], timeAt(event)]);
  };
  choose();
}

async function refresh() {
  try {
    const spans = await (await ask("/recordings")).json();
    const cameras = [...new Set(spans.map(span => span.camera))].sort();
    const extent = [spans[0]?.start, spans.reduce((last, span) => Math.max(last, span.end), 0)];
    $("#no-recordings").hidden = spans.length > 0;
    elementsFor($("#timeline"), "#track", cameras, camera => camera).forEach((row, n) =>
      showRow(row, cameras[n], spans.filter(span => span.camera === cameras[n]), extent));
  } catch {
    // The rest of the page says that the server does not answer.
  }
  setTimeout(refresh, REFRESH_MS);
}
refresh();
