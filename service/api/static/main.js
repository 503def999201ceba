// Input handling. One task runs at a time, and starting a task aborts the previous one.

import { detectObjects, fetchPreview, sendRequest, setApiKey } from "./api.js";
import { captureFrame, startCamera } from "./camera.js";
import { formatRegion, listenForRegionDrag } from "./region.js";
import * as view from "./view.js";
import { $ } from "./view.js";

const FPS_WINDOW_FRAMES = 20;
const RETRY_DELAY_MS = 1000;

let currentTask = loadModels;
let controller = new AbortController();
let models, region;

const isCameraActive = () => currentTask === processCamera && !controller.signal.aborted;

/** Run `task(signal)`, which must not update the page after `signal` aborts. */
async function runTask(task = currentTask) {
  controller.abort();
  [currentTask, controller] = [task, new AbortController()];
  const { signal } = controller;
  view.showError();
  view.showBusy(true);
  view.showCameraState(isCameraActive());
  try {
    await task(signal);
  } catch (error) {
    if (signal.aborted) return;
    controller.abort();
    view.clearViewer();
    view.showCameraState(false);
    view.showError(error);
    view.showBusy(false);
  }
  if (!signal.aborted) view.showBusy(false);
}

function setRegion(newRegion) {
  region = newRegion;
  view.showRegion(region);
}

function selectSource(task) {
  setRegion();
  view.clearViewer();
  runTask(task);
}

/** Return the options for an image of `size`, which is needed only if there is a region. */
function buildQuery(size) {
  const query = new URLSearchParams({ confidence: $("confidence").value });
  for (const checkbox of $("classes").querySelectorAll(":checked")) query.append("classes", checkbox.value);
  if (models.length > 1) query.set("model", $("model-name").value);
  if ($("tiles").valueAsNumber > 1) query.set("tiles", $("tiles").value);
  if (region) query.set("roi", formatRegion(region, size));
  return query;
}

/** Show the models and the classes of the first, unless an earlier task has. */
async function loadModels(signal) {
  if (models) return;
  const { body } = await sendRequest("v1/models", { signal });
  models = JSON.parse(await body.text());
  view.showModelSelector(models);
  view.showModel(models[0]);
}

/** Return a task for the image that `loadFile(signal)` gives. Repeated runs reuse its preview. */
function createImageTask(loadFile) {
  let file, preview, size;
  return async (signal) => {
    await loadModels(signal);
    file ??= await loadFile(signal);
    const { result, curl, timing } = await detectObjects(file, buildQuery(size), signal);
    size = { width: result.width, height: result.height };
    preview ??= await fetchPreview(file, signal);
    signal.throwIfAborted();
    await view.loadImage(preview, file.name);
    signal.throwIfAborted();
    view.showMedia("image", result.width, result.height);
    view.showResult(result, curl, timing);
  };
}

/** Keep one request in flight, with the newest frame, so frames are dropped instead of queued. */
async function processCamera(signal) {
  const [video, timestamps] = [$("video"), []];
  await loadModels(signal);
  await startCamera(video, signal);
  while (!signal.aborted) {
    try {
      const { file, size } = await captureFrame(video, $("tiles").valueAsNumber, region);
      const { result, curl, timing } = await detectObjects(file, buildQuery(size), signal);
      signal.throwIfAborted();
      if (timestamps.push(performance.now()) > FPS_WINDOW_FRAMES) timestamps.shift();
      const fps = (1000 * (timestamps.length - 1)) / (timestamps.at(-1) - timestamps[0] || 1);
      view.showError();
      view.showBusy(false);
      view.showMedia("video", video.videoWidth, video.videoHeight);
      view.showResult(result, curl, `${fps.toFixed(1)} fps · ${timing}`);
    } catch (error) {
      if (signal.aborted || !error.isRetryable) throw error;
      view.clearResult();
      view.showError(error);
      await new Promise((resolve) => setTimeout(resolve, RETRY_DELAY_MS));
    }
    await new Promise(requestAnimationFrame); // also pauses the loop while the tab is hidden
  }
}

async function fetchSample(signal) {
  return new File([(await sendRequest("sample.jpg", { signal })).body], "sample.jpg");
}

function selectFirstFile([file]) {
  if (file) selectSource(createImageTask(() => file));
}

function applyOptions() {
  view.showSliderValues();
  if (currentTask !== processCamera) runTask(); // the camera reads the options for each frame
}

$("choose").onclick = () => $("file").click();
$("file").onchange = () => {
  selectFirstFile($("file").files);
  $("file").value = "";
};
$("sample").onclick = () => selectSource(createImageTask(fetchSample));
$("camera").onclick = (event) => {
  if (event.detail <= 1) selectSource(isCameraActive() ? loadModels : processCamera); // a double click counts once
};
$("retry").onclick = () => runTask();
$("classes").onchange = applyOptions;
$("confidence").oninput = applyOptions;
$("tiles").oninput = view.showSliderValues;
$("tiles").onchange = applyOptions; // only on release, since a tiled request is expensive
$("model-name").onchange = () => {
  view.showModel(models[$("model-name").selectedIndex]);
  applyOptions();
};
$("clear-region").onclick = () => {
  setRegion();
  applyOptions();
};
listenForRegionDrag(
  $("frame"),
  (draggedRegion) => view.showRegion(draggedRegion ?? region),
  (draggedRegion) => {
    setRegion(draggedRegion ?? region);
    if (draggedRegion) applyOptions();
  },
);
new ResizeObserver(view.positionLabels).observe($("frame"));
$("key-form").onsubmit = (event) => {
  event.preventDefault();
  setApiKey($("key").value.trim());
  runTask();
};
document.addEventListener("paste", (event) => selectFirstFile(event.clipboardData.files));
for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    event.preventDefault();
    document.body.classList.toggle("dragging", type === "dragover");
    if (type === "drop") selectFirstFile(event.dataTransfer.files);
  });
}
// History navigation restores the sliders after this script has run, without an input event.
window.addEventListener("pageshow", view.showSliderValues);

view.showSliderValues();
runTask();
