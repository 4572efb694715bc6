// The page on which to try the model: a picture or the camera on one side, and the answer on the other.

import { byId, el, fill } from "../shared/dom.js";

const MOST_BARS = 10;
const FRAME_MS = 100;
const RETRY_MS = 1000;

let model = { classes: [] };
let turn = 0; // counts the sources shown, so that a late answer to an earlier one is dropped
let facing = "environment";

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const percent = (share) => `${(share * 100).toFixed(1)}%`;

async function predict(image) {
  const started = performance.now();
  try {
    const response = await fetch("predict", { method: "POST", body: image });
    return { ...(await response.json()), ms: performance.now() - started };
  } catch {
    return { error: "The server does not answer." };
  }
}

function showVerdict(tone, verdict, reason) {
  byId("answer").dataset.tone = tone;
  byId("verdict").textContent = verdict;
  byId("reason").textContent = reason;
}

/** `rows` are [class, probability], and the probability is null before there is an answer. */
function showBars(rows, chosen = [], note = "") {
  const bar = ([name, share]) =>
    el(chosen.includes(name) ? "li.chosen" : "li", {},
      el("span.clipped", { title: name }, name),
      el("span.number", {}, share === null ? "" : percent(share)),
      el("progress", { value: share ?? 0, "aria-label": name }));
  const shown = rows.filter(([name], rank) => rank < MOST_BARS || chosen.includes(name));
  fill(byId("bars"), shown.map(bar));
  const more = rows.length - shown.length;
  byId("footnote").textContent = [more && `${more.toLocaleString("en")} more classes`, note].filter(Boolean).join(" · ");
}

function showNoAnswer(tone, verdict, reason = "") {
  showVerdict(tone, verdict, reason);
  showBars(model.classes.map((name) => [name, null]));
}

function showAnswer(answer) {
  if (answer.error) return showNoAnswer("bad", "No answer", answer.error);
  const chosen = answer.labels ?? (answer.label === null ? [] : [answer.label]);
  if (answer.unfamiliar) showVerdict("warn", "Unfamiliar", "This is unlike the pictures that the model learned from, so the bars mean little.");
  else if (chosen.length) showVerdict("good", chosen.join(", "), answer.labels ? "" : `Confidence ${percent(answer.confidence)}`);
  else showVerdict("warn", answer.labels ? "No label" : "Unsure", "No class is likely enough.");
  const rows = Object.entries(answer.probabilities).sort((one, other) => other[1] - one[1]);
  showBars(rows, chosen, `Answered in ${Math.round(answer.ms)} ms`);
}

function showOnStage(id, source = "") {
  for (const child of byId("stage").children) child.hidden = child.id !== id;
  byId("source").textContent = source;
}

/** End the source that is showing, and return the next one's turn. */
function nextTurn() {
  byId("video").srcObject?.getTracks().forEach((track) => track.stop());
  byId("video").srcObject = null;
  byId("camera").textContent = "Use the camera";
  byId("switch").hidden = true;
  URL.revokeObjectURL(byId("picture").src);
  return ++turn;
}

async function useFiles(files) {
  if (!files.length) return;
  const [mine, file] = [nextTurn(), files[0]];
  byId("picture").src = URL.createObjectURL(file);
  showOnStage("picture", files.length > 1 ? `${file.name}, the first of ${files.length}` : file.name);
  showNoAnswer("", "Looking…");
  const answer = await predict(file);
  if (mine === turn) showAnswer(answer);
}

function frameOf(video) {
  const canvas = el("canvas", { width: video.videoWidth, height: video.videoHeight });
  canvas.getContext("2d").drawImage(video, 0, 0);
  return new Promise((resolve) => canvas.toBlob(resolve, "image/jpeg", 0.92));
}

async function useCamera() {
  const [mine, video] = [nextTurn(), byId("video")];
  showOnStage("invitation");
  showNoAnswer("", "Starting the camera…");
  try {
    if (!navigator.mediaDevices) throw new Error("Browsers allow the camera only on localhost or over HTTPS.");
    const stream = await navigator.mediaDevices.getUserMedia({ video: { facingMode: facing } });
    if (mine !== turn) return stream.getTracks().forEach((track) => track.stop());
    video.srcObject = stream;
    stream.getVideoTracks()[0].onended = stopCamera; // unplugged
    byId("camera").textContent = "Stop the camera";
    showOnStage("video");
    await video.play();
    const cameras = (await navigator.mediaDevices.enumerateDevices()).filter((device) => device.kind === "videoinput");
    byId("switch").hidden = mine !== turn || cameras.length < 2;
  } catch (error) {
    if (mine === turn) {
      stopCamera();
      showNoAnswer("bad", "No camera", error.message);
    }
    return;
  }
  while (mine === turn) { // one frame at a time, so that a slow model never falls behind
    const pause = sleep(FRAME_MS);
    if (!document.hidden) {
      const answer = await predict(await frameOf(video));
      if (mine === turn) showAnswer(answer);
      if (answer.error) await sleep(RETRY_MS);
    }
    await pause;
  }
}

function stopCamera() {
  nextTurn();
  showOnStage("invitation");
  showNoAnswer("", "No picture yet");
}

byId("choose").onclick = () => byId("file").click();
byId("file").onchange = ({ target }) => {
  useFiles([...target.files]);
  target.value = ""; // or choosing the same file again would do nothing
};
byId("picture").onerror = () => byId("picture").hidden || showOnStage("no-preview", byId("source").textContent);
byId("camera").onclick = () => (byId("video").srcObject ? stopCamera() : useCamera());
byId("switch").onclick = () => {
  facing = facing === "user" ? "environment" : "user";
  useCamera();
};
document.onpaste = (event) => useFiles(event.clipboardData.files);
document.ondragover = (event) => {
  event.preventDefault();
  byId("stage").classList.add("dragging");
};
document.ondragleave = () => byId("stage").classList.remove("dragging");
document.ondrop = (event) => {
  event.preventDefault();
  byId("stage").classList.remove("dragging");
  useFiles(event.dataTransfer.files);
};

model = await (await fetch("model")).json();
byId("model-name").textContent = model.name;
if (!turn) showNoAnswer("", "No picture yet");
