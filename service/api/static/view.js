// DOM rendering. File names and class names are inserted only as text nodes.

import { layOutLabels } from "./labels.js";

export const $ = (id) => document.getElementById(id);

const formatPercent = (fraction) => `${Math.round(fraction * 100)}%`;

// The same formula as get_class_color in model/processing/drawing.py.
const getClassColor = (classId) => `hsl(${(classId * 137.508) % 360} 90% 66%)`;

function createElement(tag, style, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(style)) node.style.setProperty(name, value);
  node.append(...children);
  return node;
}

/** Return the CSS position of a rectangle in an image of this size. */
function buildRectangleStyle({ x1, y1, x2, y2 }, width = 1, height = 1) {
  return {
    left: `${(100 * x1) / width}%`,
    top: `${(100 * y1) / height}%`,
    width: `${(100 * (x2 - x1)) / width}%`,
    height: `${(100 * (y2 - y1)) / height}%`,
  };
}

export function showModelSelector(models) {
  $("model-name").replaceChildren(...models.map(({ name }) => new Option(name, name)));
  $("model-section").hidden = models.length < 2;
}

export function showModel(model) {
  $("model").textContent = `${model.name} · ${model.engine} ${model.precision} on ${model.device}`;
  const labels = model.classes.map((name, id) => {
    const checkbox = Object.assign(createElement("input", {}), { type: "checkbox", value: name });
    return createElement("label", { "--class-color": getClassColor(id) }, checkbox, name);
  });
  $("classes").replaceChildren(...labels);
}

export function showSliderValues() {
  $("confidence-value").textContent = `${formatPercent($("confidence").value)} or more`;
  const tiles = $("tiles").valueAsNumber;
  $("tiles-value").textContent = tiles > 1 ? `${tiles} × ${tiles}` : "off";
}

/** Outline `region`, and offer to clear it; with no argument, show the hint. */
export function showRegion(region) {
  $("region").hidden = $("clear-region").hidden = !region;
  $("region-hint").hidden = Boolean(region);
  if (region) Object.assign($("region").style, buildRectangleStyle(region));
}

/** Show `error` with the controls that can resolve it; with no argument, hide them. */
export function showError(error) {
  $("error-message").textContent = error?.message ?? "";
  $("error").hidden = !error;
  $("retry").hidden = !error?.isRetryable;
  $("key-form").hidden = error?.status !== 401;
  if (error?.status === 401) $("key").select();
}

export function showBusy(isBusy) {
  $("busy").hidden = !isBusy;
}

export function showCameraState(isActive) {
  $("camera").textContent = isActive ? "Stop camera" : "Start camera";
}

let loadedBlob;

/** Decode `blob` into the image element, with `name` as its alternative text. */
export function loadImage(blob, name) {
  if (blob !== loadedBlob) {
    URL.revokeObjectURL($("image").src);
    Object.assign($("image"), { src: URL.createObjectURL(blob), alt: name });
    loadedBlob = blob;
  }
  return $("image").decode();
}

/** Show element `id` ("image" or "video") at this aspect ratio; with no arguments, the hint. */
export function showMedia(id, width, height) {
  $("hint").hidden = Boolean(id);
  $("frame").hidden = !id;
  for (const mediaId of ["image", "video"]) $(mediaId).hidden = mediaId !== id;
  if (id) $("frame").style.setProperty("--aspect", width / height);
}

export function clearResult() {
  for (const id of ["boxes", "labels", "detections", "count", "timing"]) $(id).replaceChildren();
  $("exchange").hidden = true;
}

export function clearViewer() {
  clearResult();
  showMedia();
}

export function positionLabels() {
  layOutLabels($("frame"), [...$("boxes").children].reverse(), $("labels").children);
}

export function showResult(result, curl, timing) {
  const { width, height, detections } = result;
  const [boxes, labels] = [[], []];
  for (const { box, label, score, class_id } of detections) {
    const side = (100 * Math.sqrt((box.x2 - box.x1) * (box.y2 - box.y1))) / width;
    const [style, text] = [{ "--class-color": getClassColor(class_id), "--side": side }, `${label} ${formatPercent(score)}`];
    const node = createElement("div", { ...style, ...buildRectangleStyle(box, width, height) });
    boxes.push(Object.assign(node, { className: "box", title: text }));
    labels.push(createElement("span", style, text));
  }
  const rows = detections.map(({ label, score, class_id }) => {
    const style = { "--class-color": getClassColor(class_id), "--score": formatPercent(score) };
    const cells = [label, formatPercent(score)].map((text) => createElement("span", {}, text));
    return createElement("li", style, ...cells);
  });
  $("boxes").replaceChildren(...boxes.reverse()); // the highest score is on top
  $("labels").replaceChildren(...labels);
  $("detections").replaceChildren(...rows);
  $("count").textContent = `${rows.length} ${rows.length === 1 ? "object" : "objects"}`;
  $("timing").textContent = timing;
  $("curl").textContent = curl;
  $("json").textContent = JSON.stringify(result, null, 2);
  $("exchange").hidden = false;
  positionLabels();
}
