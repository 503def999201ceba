// Camera capture.

const MAX_TILE_SIDE = 640; // in pixels; larger than the model's input
const CONSTRAINTS = { video: { facingMode: "environment", width: { ideal: 1280 } } }; // tiles need more than the default 640

/** Play the camera in `video` until `signal` aborts, which may happen while the permission prompt is open. */
export async function startCamera(video, signal) {
  if (!navigator.mediaDevices) throw new Error("Browsers allow the camera only on localhost or over HTTPS.");
  try {
    const stream = await navigator.mediaDevices.getUserMedia(CONSTRAINTS);
    const stopTracks = () => stream.getTracks().forEach((track) => track.stop());
    if (signal.aborted) stopTracks();
    signal.throwIfAborted();
    signal.addEventListener("abort", stopTracks);
    video.srcObject = stream;
    await video.play();
  } catch (error) {
    throw new Error(`The camera cannot be used: ${error.message}`);
  }
}

/**
 * Return the current frame of `video` as a JPEG `file`, and its `size`. Throws if its track has ended.
 * The frame is downscaled as far as `tiles` and `region` allow.
 */
export async function captureFrame(video, tiles, { x1, y1, x2, y2 } = { x1: 0, y1: 0, x2: 1, y2: 1 }) {
  if (!video.srcObject.active) throw new Error("The camera stopped: it was disconnected, or its permission was revoked.");
  const canvas = document.createElement("canvas");
  const scale = Math.min(1, (MAX_TILE_SIDE * tiles) / Math.max((x2 - x1) * video.videoWidth, (y2 - y1) * video.videoHeight));
  [canvas.width, canvas.height] = [video.videoWidth * scale, video.videoHeight * scale];
  canvas.getContext("2d").drawImage(video, 0, 0, canvas.width, canvas.height);
  const blob = await new Promise((resolve) => canvas.toBlob(resolve, "image/jpeg", 0.85));
  return { file: new File([blob], "frame.jpg"), size: { width: canvas.width, height: canvas.height } };
}
