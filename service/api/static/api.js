// HTTP requests, and error messages for a browser user.

const API_KEY_PATTERN = /^[ -~]*$/; // printable ASCII, as in an HTTP header

let apiKey = "";

/** A failed request. `status` is the HTTP status code, or 0 if there was no response. */
export class RequestError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
    this.isRetryable = status === 0 || status === 408 || status >= 500;
  }
}

export function setApiKey(key) {
  apiKey = key;
}

async function readErrorMessage(response) {
  if (response.status === 401) return apiKey ? "The API key is wrong." : "This server needs an API key.";
  const problem = await response.json().catch(() => ({})); // a proxy's error page is not JSON
  // A trailing clause about curl is advice for API clients.
  const detail = problem.detail?.replace(/;[^;]*\bcurl\b.*/, "") ?? `the server responded with HTTP ${response.status}`;
  return `${detail[0].toUpperCase()}${detail.slice(1)}.`;
}

/** Return the `body` (a Blob) and `headers` of a successful response, or throw a RequestError. */
export async function sendRequest(url, options) {
  const throwNetworkError = () => {
    throw new RequestError("The server cannot be reached.", 0);
  };
  const response = await fetch(url, options).catch(throwNetworkError);
  if (!response.ok) throw new RequestError(await readErrorMessage(response), response.status);
  return { body: await response.blob().catch(throwNetworkError), headers: response.headers };
}

/** fetch reports an unreadable file or an invalid header as a network error, so check both first. */
async function postImage(url, file, signal) {
  if (!API_KEY_PATTERN.test(apiKey)) throw new RequestError("An API key can contain only ASCII characters.", 401);
  const reader = file.stream().getReader();
  await reader.read().catch(() => {
    throw new Error(`${file.name} cannot be read: it is a directory, or was moved or changed. Choose an image again.`);
  });
  await reader.cancel();
  const body = new FormData(); // unlike a raw body, a form's file is never parsed as JSON or base64
  body.append("image", file);
  return sendRequest(url, { method: "POST", body, headers: apiKey ? { "X-API-Key": apiKey } : {}, signal });
}

const quoteForShell = (text) => `'${text.replaceAll("'", `'\\''`)}'`;

/** Return the `result` for `file` with the options in `query`, its `timing` and an equivalent `curl` command. */
export async function detectObjects(file, query, signal) {
  const [url, startTime] = [new URL(`v1/detect?${query}`, location), performance.now()];
  const { body, headers } = await postImage(url, file, signal);
  const inferenceTime = Number(/inference;dur=([\d.]+)/.exec(headers.get("Server-Timing"))?.[1]);
  const keyOption = apiKey ? ' -H "X-API-Key: $YOLOD_API_KEY"' : "";
  return {
    result: JSON.parse(await body.text()),
    curl: `curl${keyOption} --data-binary ${quoteForShell(`@${file.name}`)} ${quoteForShell(url.href)}`,
    timing: `${Math.round(performance.now() - startTime)} ms · model ${inferenceTime.toFixed(1)} ms`,
  };
}

/**
 * Return the pixels that the server decodes from `file`, as a JPEG without metadata.
 * Browsers differ from the server in formats, EXIF orientation, animation and transparency.
 */
export async function fetchPreview(file, signal) {
  return (await postImage("preview", file, signal)).body;
}
